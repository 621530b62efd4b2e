"""The recurrent layers and cells in TorchScript, where they run PyTorch's own op.

TorchScript cannot call a base class's `forward`, and compiles a method for one set of types.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Scripted(torch.nn.RNNBase):
    __constants__ = [*torch.nn.RNNBase.__constants__, "drop_connect"]  # noqa: RUF012
    __overloads__ = {"forward": ["_script_padded", "_script_packed"]}  # noqa: RUF012

    drop_connect = 0.0

    def __prepare_scriptable__(self) -> "Scripted":
        self._update_flat_weights()
        vars(self).pop("__overloads__", None)  # PyTorch leaves those of an earlier class here
        return self

    def _script_op(self, x: Tensor, sizes: Tensor | None, states: list[Tensor]) -> list[Tensor]:
        """Returns y and the final states. A padded x is time major."""
        if self.training and self.drop_connect > 0:
            raise RuntimeError("TorchScript has no drop_connect: call eval() first")
        count = self.num_layers * (2 if self.bidirectional else 1)
        batch_size = x.size(1) if sizes is None else int(sizes[0])
        widths = [self.proj_size if self.proj_size else self.hidden_size, self.hidden_size]
        if len(states) == 0:
            states = [x.new_zeros([count, batch_size, width]) for width in widths]
        self.check_input(x, sizes)
        for index, state in enumerate(states):
            self.check_hidden_size(state, (count, batch_size, widths[index]))
        weights: list[Tensor] = self._flat_weights  # type: ignore[assignment]
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if self.mode == "GRU":
            if sizes is None:
                return list(torch.gru(x, states[0], weights, *options, False))
            return list(torch.gru(x, sizes, states[0], weights, *options))
        if sizes is None:
            return list(torch.lstm(x, states, weights, *options, False))
        return list(torch.lstm(x, sizes, states, weights, *options))

    def _script_tensor(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        if x.dim() == 2:
            batched = self._script_op(x.unsqueeze(1), None, [each.unsqueeze(1) for each in states])
            return [each.squeeze(1) for each in batched]
        results = self._script_op(x.transpose(0, 1) if self.batch_first else x, None, states)
        results[0] = results[0].transpose(0, 1) if self.batch_first else results[0]
        return results

    def _script_sequence(
        self, x: PackedSequence, states: list[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        data, sizes, to_sorted, to_original = x
        results = self._script_op(data, sizes, [reordered(each, to_sorted) for each in states])
        finals = [reordered(each, to_original) for each in results[1:]]
        return PackedSequence(results[0], sizes, to_sorted, to_original), finals


class ScriptedLSTM(Scripted):
    @torch.jit.export
    def _script_padded(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, h, c = self._script_tensor(input, [] if hx is None else list(hx))
        return y, (h, c)

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        y, finals = self._script_sequence(input, [] if hx is None else list(hx))
        return y, (finals[0], finals[1])


class ScriptedGRU(Scripted):
    @torch.jit.export
    def _script_padded(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, h = self._script_tensor(input, [] if hx is None else [hx])
        return y, h

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        y, finals = self._script_sequence(input, [] if hx is None else [hx])
        return y, finals[0]


class ScriptedCell(torch.nn.RNNCellBase):
    def _script(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        """Returns h, or h and c."""
        batched = x.dim() != 1
        if not batched:
            x, states = x[None], [each[None] for each in states]
        if len(states) == 0:
            states = [x.new_zeros([x.size(0), self.hidden_size])] * 2
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        if self.weight_hh.size(0) == 3 * self.hidden_size:
            finals = [torch.gru_cell(x, states[0], *weights)]
        else:
            finals = list(torch.lstm_cell(x, states, *weights))
        return finals if batched else [each[0] for each in finals]


def reordered(states: Tensor, order: Tensor | None) -> Tensor:
    """Along the batch, which is the last axis but one."""
    return states if order is None else states.index_select(-2, order)
