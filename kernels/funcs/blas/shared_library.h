// Libraries that are opened when first needed, so that SeqFuse builds and loads without them.
#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "kernels/funcs/core/error.h"

namespace seqfuse {

// Where pip puts such libraries. They are searched before the system's folders.
SEQFUSE_API void SetLibraryFolders(std::vector<std::string> folders);

class SharedLibrary {
 public:
  // Prefers a file that the process has loaded already. If none opens, the error gives `advice`.
  SharedLibrary(std::initializer_list<const char*> files, const char* advice);

  template <typename Function>
  Function* Find(const char* name) const {
    if (void* address = dlsym(handle_, name)) return reinterpret_cast<Function*>(address);
    throw RuntimeError(dlerror());
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace seqfuse
