#include "kernels/funcs/blas/shared_library.h"

namespace seqfuse {
namespace {

std::vector<std::string> library_folders;

}  // namespace

void SetLibraryFolders(std::vector<std::string> folders) { library_folders = std::move(folders); }

SharedLibrary::SharedLibrary(std::initializer_list<const char*> files, const char* advice) {
  const auto open = [&](const std::string& prefix, int flags) {
    for (const char* file : files) {
      if (!handle_) handle_ = dlopen((prefix + file).c_str(), RTLD_NOW | flags);
    }
  };
  open("", RTLD_NOLOAD);
  for (const std::string& folder : library_folders) open(folder + "/", 0);
  open("", 0);
  if (!handle_) throw RuntimeError("cannot open ", *files.begin(), ". ", advice);
}

}  // namespace seqfuse
