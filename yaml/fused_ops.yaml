# The forward ops, in alphabetical order. docs/adding-an-op.md describes the fields.

- op : bwd_dtrap_ddt
  args : (Tensor trap, Tensor dt, Tensor dfactor, Tensor dgamma_diag, Tensor cu_seqlens)
  output : Tensor(ddt), Tensor(dtrap)
  optional : cu_seqlens
  infer_meta :
    func : BwdDtrapDdtInferMeta
  kernel :
    func : bwd_dtrap_ddt
    data_type : dt
  sharding :
    batch_size :
      0 : trap, dt, dfactor, dgamma_diag, ddt, dtrap
    num_heads :
      1 : trap, dt, dfactor, dgamma_diag, ddt, dtrap
  doc : |
    Run the backward pass of `fused_trapezoid_weights`, for code that calls it by hand.

    With `lam = sigmoid(trap)`, `g = dfactor + dgamma_diag`, and p the dfactor of the token before or 0 at
    a sequence's start, `ddt = lam * g + (1 - lam) * p` and `dtrap = dt * lam * (1 - lam) * (g - p)`.
    It has no gradient itself.

    Args:
        trap: `[batch_size, num_heads, seq_len]`, before its sigmoid.
        dt: Like trap. The four tensors may differ in dtype.
        dfactor: Like trap: the gradient of factor.
        dgamma_diag: Like trap: the gradient of gamma.
        cu_seqlens: `[num_sequences + 1]`, as in `fused_mamba3_scan`.

    Returns:
        ddt: Like dt.
        dtrap: Like trap.

# `packing` is for the layers, and is no argument of the public functions. With it x is one
# row of tokens, laid out as kernels/fusion/common/rnn/packing.h describes. `float32_h` and
# `float32_c` ask for final states in float32 beside a half x, and the wrappers set them.
- op : chain_summaries
  args : (Tensor offsets, Tensor transitions, Tensor states, Tensor thetas, Tensor keys,
          Tensor values, Tensor mimo_v, bool reverse = false, bool keys_first = false)
  output : Tensor(state), Tensor(theta), Tensor(k_prev), Tensor(v_prev)
  optional : thetas, keys, values, mimo_v, theta, k_prev, v_prev
  internal : true
  infer_meta :
    func : ChainSummariesInferMeta
  kernel :
    func : chain_summaries
    data_type : states
  doc : |
    Find the state before one rank's stretch, from the gathered summaries of a scan.

    `offsets` has each rank's number less this one's. With `reverse`, the states are the stretches'
    gradient summaries, and the result is the gradient of the state after this rank's stretch.
    thetas, keys and values are the other parts of Mamba-3's states.

- op : fused_gru
  args : (Tensor x, Tensor weight_ih, Tensor weight_hh, Tensor bias_ih, Tensor bias_hh,
          Tensor initial_h, Tensor sequence_length, bool reverse = false, bool time_major = false,
          str precision = "tf32", bool save = true, int64_t[] packing = {}, bool float32_h = false)
  output : Tensor(y), Tensor(h), Tensor(saved)
  optional : bias_ih, bias_hh, initial_h, sequence_length, saved
  intermediate : saved
  infer_meta :
    func : FusedGruInferMeta
  kernel :
    func : fused_gru
    data_type : x
  save_attr : save
  sharding :
    batch_size :
      1 if time_major else 0 : x, y, saved
      0 : initial_h, sequence_length, h
  backward : fused_gru_grad
  doc : |
    Run one layer and direction of a GRU.

    The gates are ordered r, z, n, with `n = tanh(W_n x + b_in + r (U_n h + b_hn))` and
    `h' = z h + (1 - z) n`. The other arguments are those of `fused_lstm`.

    Args:
        x: `[batch_size, seq_len, input_size]`.
        weight_ih: `[3 * hidden_size, input_size]`.
        weight_hh: `[3 * hidden_size, hidden_size]`.
        bias_ih: `[3 * hidden_size]`, or None.
        bias_hh: `[3 * hidden_size]`, or None.
        initial_h: `[batch_size, hidden_size]`, or None for zeros.

    Returns:
        y: `[batch_size, seq_len, hidden_size]`.
        h: `[batch_size, hidden_size]`, after each row's last step. It has initial_h's dtype.
            Without one it has x's, or float32 under autocast.

- op : fused_lstm
  args : (Tensor x, Tensor weight_ih, Tensor weight_hh, Tensor bias_ih, Tensor bias_hh,
          Tensor initial_h, Tensor initial_c, Tensor sequence_length, Tensor weight_ho,
          bool reverse = false, bool time_major = false, str precision = "tf32",
          bool return_cells = false, bool save = true, int64_t[] packing = {},
          bool float32_h = false, bool float32_c = false)
  output : Tensor(y), Tensor(h), Tensor(c), Tensor(cells), Tensor(saved)
  optional : bias_ih, bias_hh, initial_h, initial_c, sequence_length, weight_ho, cells, saved
  intermediate : saved
  infer_meta :
    func : FusedLstmInferMeta
  kernel :
    func : fused_lstm
    data_type : x
  save_attr : save
  sharding :
    batch_size :
      1 if time_major else 0 : x, y, cells, saved
      0 : initial_h, initial_c, sequence_length, h, c
  backward : fused_lstm_grad
  doc : |
    Run one layer and direction of an LSTM, whose gates are ordered i, f, g, o.

    Weights, biases and states have x's dtype, or float32 if x is half. All get gradients. Below,
    output_size is proj_size with `weight_ho`, and else hidden_size.

    Args:
        x: `[batch_size, seq_len, input_size]`.
        weight_ih: `[4 * hidden_size, input_size]`.
        weight_hh: `[4 * hidden_size, output_size]`.
        bias_ih: `[4 * hidden_size]`, or None.
        bias_hh: `[4 * hidden_size]`, or None.
        initial_h: `[batch_size, output_size]`, or None for zeros.
        initial_c: `[batch_size, hidden_size]`, or None for zeros.
        sequence_length: `[batch_size]`, int32 or int64, from 0 to seq_len and in any order. Past
            a row's length its input is ignored, its outputs are 0 and its state stays.
        weight_ho: `[proj_size, hidden_size]`, which projects h at every step, or None.
        reverse: Whether to run from each row's last valid token to its first.
        time_major: Whether the first two axes of x, y and cells are swapped.
        precision: Of the matrix products of float32 tensors on the GPU: `"tf32"`, `"fp32"` or
            `"bf16"`. By default it follows the framework's TF32 switch. Half tensors use their own
            type.
        return_cells: Whether to return c for every token.
        save: Whether to keep the gates for a backward pass, which otherwise computes them again.
            By default, whenever an input needs a gradient.

    Returns:
        y: `[batch_size, seq_len, output_size]`.
        h: `[batch_size, output_size]`, after each row's last step. It has initial_h's dtype, or
            without one x's.
        c: `[batch_size, hidden_size]`, likewise. Under autocast it is float32.
        cells: `[batch_size, seq_len, hidden_size]`, or None without `return_cells`.

- op : fused_mamba2_scan
  args : (Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor D, Tensor z, Tensor dt_bias,
          Tensor initial_states, Tensor mask, Tensor cu_seqlens, double[] dt_limit,
          bool dt_softplus = false, bool return_final_states = false, bool save = true)
  output : Tensor(y), Tensor(final_states), Tensor(saved)
  optional : D, z, dt_bias, initial_states, mask, cu_seqlens, final_states, saved
  intermediate : saved
  pool : (initial_states -> final_states)
  serving : has_initial_state, snapshot_every
  summary : final_states
  infer_meta :
    func : FusedMamba2ScanInferMeta
  kernel :
    func : fused_mamba2_scan
    data_type : x
  save_attr : save
  sharding :
    batch_size :
      0 : x, dt, B, C, z, initial_states, mask, y, final_states, saved
    num_heads :
      2 : x, dt, B, C, z, y
      1 : initial_states, final_states, saved
      0 : A, D, dt_bias
    broadcasts : B, C
  backward : fused_mamba2_scan_grad
  doc : |
    Run Mamba-2's scan over whole sequences.

    For each head and token, with a state S of `[value_dim, key_dim]`:

        step = clip(softplus(dt + dt_bias), *dt_limit)
        S = exp(step * A) * S + step * outer(x, B)
        y = (S @ C + D * x) * silu(z)

    The arguments are those of `mamba_ssm`'s `mamba_chunk_scan_combined`, but for `seq_idx`, whose job
    `cu_seqlens` does here. Every floating-point input but the mask gets a gradient. Without
    `cu_seqlens`, num_sequences is batch_size.

    Args:
        x: `[batch_size, seq_len, num_heads, value_dim]`.
        dt: `[batch_size, seq_len, num_heads]`, of any floating-point dtype, as are A, D and dt_bias.
        A: `[num_heads]`: the negative rate of decay itself, not its logarithm.
        B: `[batch_size, seq_len, num_groups, key_dim]`, of x's dtype. Head h uses group
            `h // (num_heads / num_groups)`.
        C: Like B.
        chunk_size: Ignored.
        D: `[num_heads]` or `[num_heads, value_dim]`, or None for zeros.
        z: Like x, or None for no gate.
        dt_bias: `[num_heads]`, or None for zeros.
        initial_states: `[num_sequences, num_heads, value_dim, key_dim]`, or None for zeros. States
            are float32, or float64 beside a float64 x.
        dt_softplus: Whether to apply the softplus.
        dt_limit: The least and the greatest step. A step beyond them passes no gradient to dt.
        return_final_states: Whether to return the state.
        mask: `[batch_size, seq_len]`, of bools or numbers. Where it is 0 the inputs are ignored, the
            state stays and y is 0.
        cu_seqlens: `[num_sequences + 1]`, int32 or int64: the bounds of the sequences packed along
            seq_len, each of which starts afresh. batch_size must be 1.
        save: Whether to keep checkpoints for a backward pass, which otherwise computes them again.
            By default, whenever an input needs a gradient and the chunked kernel may run.
        state_indices: `[num_sequences]`, int32 or int64: each sequence's row of initial_states, which is
            then a pool that is updated in place. At -1 the sequence is skipped.
        has_initial_state: `[num_sequences]`: where it is false, the sequence starts from zeros.
        snapshot_every: A multiple of 64, which adds a last result: the state after each whole
            stretch of this many tokens. With any of these three the op has no gradient.
        sequence_group: A process group, or in JAX an axis name of `shard_map`, whose ranks each hold
            one stretch of every row, in rank order. The first rank's initial state is that of the
            whole sequence, and each rank returns the state after its own stretch.

    Returns:
        y: Like x. Without `return_final_states` it is returned alone.
        state: Like initial_states, after each sequence's last token.

- op : fused_mamba2_step
  args : (Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor D, Tensor z, Tensor dt_bias,
          Tensor state, double[] dt_limit, bool dt_softplus = false)
  output : Tensor(y), Tensor(new_state)
  optional : D, z, dt_bias
  pool : (state -> new_state)
  serving : save_indices
  infer_meta :
    func : FusedMamba2StepInferMeta
  kernel :
    func : fused_mamba2_step
    data_type : x
  sharding :
    batch_size :
      0 : x, dt, B, C, z, state, y, new_state
    num_heads :
      -2 : x, B, C, z, y
      -1 : dt
      1 : state, new_state
      0 : A, D, dt_bias
    broadcasts : B, C
  backward : fused_mamba2_step_grad
  doc : |
    Advance `fused_mamba2_scan` by one token. The other arguments are that op's.

    Args:
        x: `[batch_size, num_heads, value_dim]`, or with an axis for a seq_len of 1. Likewise dt, B, C
            and z.
        state: `[batch_size, num_heads, value_dim, key_dim]`. With `state_indices` it is a pool with
            any number of rows, which is updated in place.
        state_indices: `[batch_size]`, int32 or int64: each token's row in the pool. No row may
            come twice. At -1 no state changes and y is 0. With it the op has no gradient.
        save_indices: `[batch_size, seq_len]`, with `state_indices`: the step takes up to 8 tokens,
            and writes the state after each to these rows instead, or at -1 nowhere.

    Returns:
        y: Like x.
        state: The new state, or with `state_indices` the pool itself.

- op : fused_mamba3_mimo_scan
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor mimo_v, Tensor mimo_z, Tensor mimo_out, Tensor angles, Tensor d,
          Tensor z, Tensor norm_weight, Tensor theta, Tensor s, Tensor k_prev, Tensor v_prev,
          Tensor mask, Tensor cu_seqlens, bool output_final_state = false, double norm_eps = 1e-5)
  output : Tensor(y), Tensor(new_theta), Tensor(new_s), Tensor(new_k_prev), Tensor(new_v_prev)
  optional : mimo_z, d, z, norm_weight, theta, s, k_prev, v_prev, mask, cu_seqlens, new_theta,
             new_s, new_k_prev, new_v_prev
  pool : (theta -> new_theta), (s -> new_s), (k_prev -> new_k_prev), (v_prev -> new_v_prev)
  serving : has_initial_state, snapshot_every
  summary : new_s
  infer_meta :
    func : FusedMamba3MimoScanInferMeta
  kernel :
    func : fused_mamba3_mimo_scan
    data_type : v
  sharding :
    batch_size :
      0 : q, k, v, adt, dt, trap, angles, z, theta, s, k_prev, v_prev, mask, y, new_theta, new_s,
          new_k_prev, new_v_prev
    num_heads :
      -2 : q, k, v, angles, z, k_prev, y, new_k_prev
      1 : adt, dt, trap, theta, s, v_prev, new_theta, new_s, new_v_prev
      0 : q_bias, k_bias, mimo_v, mimo_z, mimo_out, d, norm_weight
    broadcasts : q, k, angles
  backward : fused_mamba3_mimo_scan_grad
  doc : |
    Run Mamba-3's multi-input multi-output scan, in which several ranks share one state.

    For each head and token, with `lam = sigmoid(trap)` and r over the ranks:

        theta = (theta + pi * tanh(angles) * dt) mod 2 pi
        q_r, k_r = rotate(q[r] + q_bias[r], theta), rotate(k[r] + k_bias[r], theta)
        X = sum(outer(v * mimo_v[r], k_r))
        s = exp(adt) * (s + (1 - lam) * dt * X_prev) + lam * dt * X
        y_r = norm(s @ q_r + d * v * mimo_v[r])
        y = sum(y_r * silu(z * mimo_z[r]) * mimo_out[r])

    X_prev is the X of the token before, which the state holds as that token's v and k_r. Angle i rotates
    the channels i and `i + key_dim // 2`, unlike in `fused_mamba3_scan`, whose other arguments these are.
    Every floating-point input but the mask gets a gradient.

    Args:
        q: `[batch_size, seq_len, rank, num_groups, key_dim]`, with a rank of 1 to 16.
        k: Like q.
        q_bias: `[num_heads, rank, key_dim]`, of any floating-point dtype, as are all the weights.
        k_bias: Like q_bias.
        mimo_v: `[num_heads, rank, value_dim]`.
        mimo_z: Like mimo_v. Without z it may be None.
        mimo_out: Like mimo_v.
        initial_state: `(theta, s, k_prev, v_prev)`, or None for zeros. k_prev is
            `[num_sequences, rank, num_heads, key_dim]`.
        norm_weight: `[num_heads, value_dim]`: the weight of an RMS norm over value_dim, or None for no
            norm.
        norm_eps: Added to that norm's mean square.

    Returns:
        y: Like v.
        state: Like initial_state, after each sequence's last token, or None.

- op : fused_mamba3_mimo_step
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor mimo_v, Tensor mimo_z, Tensor mimo_out, Tensor angles, Tensor d,
          Tensor z, Tensor norm_weight, Tensor theta, Tensor s, Tensor k_prev, Tensor v_prev,
          double norm_eps = 1e-5)
  output : Tensor(y), Tensor(new_theta), Tensor(new_s), Tensor(new_k_prev), Tensor(new_v_prev)
  optional : mimo_z, d, z, norm_weight
  pool : (theta -> new_theta), (s -> new_s), (k_prev -> new_k_prev), (v_prev -> new_v_prev)
  serving : save_indices
  infer_meta :
    func : FusedMamba3MimoStepInferMeta
  kernel :
    func : fused_mamba3_mimo_step
    data_type : v
  sharding :
    batch_size :
      0 : q, k, v, adt, dt, trap, angles, z, theta, s, k_prev, v_prev, y, new_theta, new_s,
          new_k_prev, new_v_prev
    num_heads :
      -2 : q, k, v, angles, z, k_prev, y, new_k_prev
      1 : adt, dt, trap, theta, s, v_prev, new_theta, new_s, new_v_prev
      0 : q_bias, k_bias, mimo_v, mimo_z, mimo_out, d, norm_weight
    broadcasts : q, k, angles
  backward : fused_mamba3_mimo_step_grad
  doc : |
    Advance `fused_mamba3_mimo_scan` by one token.

    The inputs are that op's, with a seq_len of 1 or without that axis.

    Args:
        state: `(theta, s, k_prev, v_prev)`, with batch_size rows. With `state_indices` they are
            pools with any number of rows, which are updated in place.
        state_indices: `[batch_size]`, int32 or int64: each token's row in the pools. No row may
            come twice. At -1 no state changes and y is 0. With it the op has no gradient.
        save_indices: `[batch_size, seq_len]`, with `state_indices`: the step takes up to 8 tokens,
            and writes the state after each to these rows instead, or at -1 nowhere.

    Returns:
        y: Like v.
        state: The new state, or with `state_indices` the pools themselves.

- op : fused_mamba3_scan
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor angles, Tensor d, Tensor z, Tensor theta, Tensor s, Tensor k_prev,
          Tensor v_prev, Tensor mask, Tensor cu_seqlens, bool output_final_state = false,
          bool save = true)
  output : Tensor(y), Tensor(new_theta), Tensor(new_s), Tensor(new_k_prev), Tensor(new_v_prev),
           Tensor(saved)
  optional : d, z, theta, s, k_prev, v_prev, mask, cu_seqlens, new_theta, new_s, new_k_prev,
             new_v_prev, saved
  intermediate : saved
  added : mask
  pool : (theta -> new_theta), (s -> new_s), (k_prev -> new_k_prev), (v_prev -> new_v_prev)
  serving : has_initial_state, snapshot_every
  summary : new_s
  infer_meta :
    func : FusedMamba3ScanInferMeta
  kernel :
    func : fused_mamba3_scan
    data_type : v
  save_attr : save
  sharding :
    batch_size :
      0 : q, k, v, adt, dt, trap, angles, z, theta, s, k_prev, v_prev, mask, y, new_theta, new_s,
          new_k_prev, new_v_prev, saved
    num_heads :
      -2 : q, k, v, angles, z, y
      1 : adt, dt, trap, theta, s, k_prev, v_prev, new_theta, new_s, new_k_prev, new_v_prev,
          saved
      0 : q_bias, k_bias, d
    broadcasts : q, k, angles
  backward : fused_mamba3_scan_grad
  doc : |
    Run Mamba-3's single-input single-output scan over whole sequences.

    For each head and token, with `lam = sigmoid(trap)`:

        theta = (theta + pi * tanh(angles) * dt) mod 2 pi
        q_t, k_t = rotate(q + q_bias, theta), rotate(k + k_bias, theta)
        s = exp(adt) * (s + (1 - lam) * dt * outer(v_prev, k_prev)) + lam * dt * outer(v, k_t)
        y = (s @ q_t + d * v) * silu(z)
        k_prev, v_prev = k_t, v

    Angle i rotates the channels 2i and 2i + 1. All eleven inputs and the initial state get gradients.
    Without `cu_seqlens`, num_sequences is batch_size.

    Args:
        q: `[batch_size, seq_len, num_groups, key_dim]`. Head h uses group
            `h // (num_heads / num_groups)`.
        k: Like q.
        v: `[batch_size, seq_len, num_heads, value_dim]`, of q's dtype.
        adt: `[batch_size, num_heads, seq_len]`: the logarithm of the decay. It is float32, or
            float64 beside a float64 v; a half tensor is cast.
        dt: Like adt.
        trap: Like adt, before its sigmoid, of any floating-point dtype.
        q_bias: `[num_heads, key_dim]`, of any floating-point dtype.
        k_bias: Like q_bias.
        angles: `[batch_size, seq_len, num_heads, num_angles]`, of adt's dtype, with at most
            key_dim / 2 angles. One head broadcasts.
        d: `[num_heads]`, of any floating-point dtype, or None for zeros.
        z: Like v, or None for no gate.
        initial_state: `(theta, s, k_prev, v_prev)` in adt's dtype, or None for zeros. Each is
            `[num_sequences, num_heads, ...]`, and they end in `num_angles`, `value_dim, key_dim`,
            `key_dim` and `value_dim`.
        output_final_state: Whether to return the state.
        cu_seqlens: `[num_sequences + 1]`, int32 or int64: the bounds of the sequences packed along
            seq_len. batch_size must be 1.
        save: Whether to keep checkpoints for a backward pass, which otherwise computes them again.
            By default, whenever an input needs a gradient and the chunked kernel may run.
        mask: `[batch_size, seq_len]`, of bools or numbers. Where it is 0 the inputs are ignored, the
            state stays and y is 0.
        state_indices: `[num_sequences]`, int32 or int64: each sequence's row of initial_state, which is
            then a pool that is updated in place. At -1 the sequence is skipped.
        has_initial_state: `[num_sequences]`: where it is false, the sequence starts from zeros.
        snapshot_every: A multiple of 64, which adds a last result: the state after each whole
            stretch of this many tokens. With any of these three the op has no gradient.
        sequence_group: A process group, or in JAX an axis name of `shard_map`, whose ranks each hold
            one stretch of every row, in rank order. The first rank's initial state is that of the
            whole sequence, and each rank returns the state after its own stretch.

    Returns:
        y: Like v.
        state: Like initial_state, after each sequence's last token, or None.

- op : fused_mamba3_split
  args : (Tensor x, Tensor dt_bias, Tensor k_weight, Tensor q_weight, Tensor is_heavy_tail,
          int64_t num_groups = 1, str A_activation = "softplus", double A_floor = 1e-4,
          double eps = 1e-5)
  output : Tensor(q), Tensor(k), Tensor(adt), Tensor(dt), Tensor(trap), Tensor(angles)
  optional : is_heavy_tail
  infer_meta :
    func : FusedMamba3SplitInferMeta
  kernel :
    func : fused_mamba3_split
    data_type : x
  sharding :
    batch_size :
      0 : x, q, k, adt, dt, trap, angles
  backward : fused_mamba3_split_grad
  doc : |
    Turn a Mamba-3 block's projection into the inputs of its scan, in one pass.

    The channels of x are k, q, dt, A, trap and the angles, in that order. k and q get an RMS norm,
    and the others become:

        dt = softplus(dt + dt_bias)
        adt = -dt * max(A_activation(A), A_floor)

    Args:
        x: `[batch_size, seq_len, 2 * num_groups * key_dim + 3 * num_heads + num_angles]`: the
            projection after its z and v.
        dt_bias: `[num_heads]`, of any floating-point dtype.
        k_weight: `[key_dim]`, of any floating-point dtype.
        q_weight: Like k_weight.
        is_heavy_tail: `[1]`, a bool or a number. If given, it chooses the activation instead of
            `A_activation`, so that a traced program can follow its checkpoint.
        num_groups: The heads of q and of k. For the multi-input scan it counts the ranks too.
        A_activation: "softplus", or "heavy_tail", which is `1 + A` from 0 on and else `1 / (1 - A)`.
        A_floor: The least rate of decay.
        eps: Added to the mean squares.

    Returns:
        q: `[batch_size, seq_len, num_groups, key_dim]`.
        k: Like q.
        adt: `[batch_size, num_heads, seq_len]`, in float32, or float64 if x is.
        dt: Like adt.
        trap: `[batch_size, num_heads, seq_len]`, in x's dtype.
        angles: `[batch_size, seq_len, 1, num_angles]`, in adt's dtype.

- op : fused_mamba3_step
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor angles, Tensor d, Tensor z, Tensor theta, Tensor s, Tensor k_prev,
          Tensor v_prev)
  output : Tensor(y), Tensor(new_theta), Tensor(new_s), Tensor(new_k_prev), Tensor(new_v_prev)
  optional : d, z
  pool : (theta -> new_theta), (s -> new_s), (k_prev -> new_k_prev), (v_prev -> new_v_prev)
  serving : save_indices
  added : save_indices
  infer_meta :
    func : FusedMamba3StepInferMeta
  kernel :
    func : fused_mamba3_step
    data_type : v
  sharding :
    batch_size :
      0 : q, k, v, adt, dt, trap, angles, z, theta, s, k_prev, v_prev, y, new_theta, new_s,
          new_k_prev, new_v_prev
    num_heads :
      -2 : q, k, v, angles, z, y
      1 : adt, dt, trap, theta, s, k_prev, v_prev, new_theta, new_s, new_k_prev, new_v_prev
      0 : q_bias, k_bias, d
    broadcasts : q, k, angles
  backward : fused_mamba3_step_grad
  doc : |
    Advance `fused_mamba3_scan` by one token.

    The eleven inputs are that op's, with a seq_len of 1 or without that axis.

    Args:
        state: `(theta, s, k_prev, v_prev)`, with batch_size rows. With `state_indices` they are
            pools with any number of rows, which are updated in place.
        state_indices: `[batch_size]`, int32 or int64: each token's row in the pools. No row may
            come twice. At -1 no state changes and y is 0. With it the op has no gradient.
        save_indices: `[batch_size, seq_len]`, with `state_indices`: the step takes up to 8 tokens,
            and writes the state after each to these rows instead, or at -1 nowhere.

    Returns:
        y: Like v.
        state: The new state, or with `state_indices` the pools themselves.

- op : fused_qkv_rope
  args : (Tensor qkv, Tensor inv_freq, Tensor position_ids, Tensor offsets, Tensor cu_seqlens,
          Tensor q_norm, Tensor k_norm, int64_t num_heads, int64_t num_kv_heads, str style,
          double base = 10000.0, double[] frequencies = {}, int64_t rotary_dim = -1,
          double scale = 1.0, int64_t offset = 0, int64_t[] mrope_sections = {},
          double norm_eps = 1e-6, bool mrope_interleaved = false)
  output : Tensor(out_q), Tensor(out_k), Tensor(out_v)
  optional : inv_freq, position_ids, offsets, cu_seqlens, q_norm, k_norm
  infer_meta :
    func : FusedQkvRopeInferMeta
  kernel :
    func : fused_qkv_rope
    data_type : qkv
  data_transform :
    skip_transform : inv_freq, offsets
  dynamic_attrs : offset
  learnable : inv_freq
  linear_in : qkv
  sharding :
    batch_size :
      0 : qkv, offsets, out_q, out_k, out_v
      -2 : position_ids
    broadcasts : position_ids, offsets
  backward : fused_qkv_rope_grad
  doc : |
    Split a packed QKV projection, normalise q and k per head and rotate them, in one pass.

    The backward pass writes one packed gradient. v is copied, not rotated. The keyword arguments
    are those of `fused_rope`.

    Args:
        qkv: `[batch_size, seq_len, (num_heads + 2 * num_kv_heads) * head_dim]`. Each token holds
            all its query heads, then its key heads, then its value heads.
        num_heads: The number of query heads.
        num_kv_heads: The number of key heads, and of value heads.

    Returns:
        q: `[batch_size, seq_len, num_heads, head_dim]`.
        k: `[batch_size, seq_len, num_kv_heads, head_dim]`.
        v: `[batch_size, seq_len, num_kv_heads, head_dim]`.

# The wrapper spreads `weights` over the arrays. `packing` and the last two attributes are as in
# fused_lstm.
- op : fused_rnn_stack
  args : (Tensor x, Tensor initial_h, Tensor initial_c, Tensor sequence_length, Tensor[8] weight_ih,
          Tensor[8] weight_hh, Tensor[8] bias_ih, Tensor[8] bias_hh, Tensor[8] weight_ho,
          str cell = "lstm", bool bidirectional = false, bool time_major = false,
          str precision = "tf32", bool return_cells = false, bool save = true,
          int64_t[] packing = {}, bool float32_h = false, bool float32_c = false)
  output : Tensor(y), Tensor(h), Tensor(c), Tensor(cells), Tensor(saved)
  optional : initial_h, initial_c, sequence_length, weight_ih, weight_hh, bias_ih, bias_hh,
             weight_ho, c, cells, saved
  intermediate : saved
  infer_meta :
    func : FusedRnnStackInferMeta
  kernel :
    func : fused_rnn_stack
    data_type : x
  save_attr : save
  sharding :
    batch_size :
      1 if time_major else 0 : x, y, cells, saved
      1 : initial_h, initial_c, h, c
      0 : sequence_length
  backward : fused_rnn_stack_grad
  doc : |
    Run several layers of an LSTM or a GRU, in one direction or in both.

    On the GPU the two directions run at once. The other arguments, and the dtypes, are those of
    `fused_lstm`. Below, count is `num_layers * directions`, which is at most 8.

    Args:
        x: `[batch_size, seq_len, input_size]`.
        weights: For each layer and then each direction, `(weight_ih, weight_hh, bias_ih, bias_hh,
            weight_ho)`. The last three may be None or left out. All have one hidden_size and one
            output_size, and the later layers have `directions * output_size` inputs.
        initial_h: `[count, batch_size, output_size]`, or None for zeros.
        initial_c: `[count, batch_size, hidden_size]`, or None for zeros. A GRU has none.
        cell: `"lstm"` or `"gru"`.
        bidirectional: Whether each layer has a second direction, which runs in reverse.

    Returns:
        y: `[batch_size, seq_len, directions * output_size]`, from the last layer.
        h: `[count, batch_size, output_size]`.
        c: `[count, batch_size, hidden_size]`, or None for a GRU.
        cells: `[batch_size, seq_len, count * hidden_size]`, or None without `return_cells`.

- op : fused_rope
  args : (Tensor q, Tensor k, Tensor inv_freq, Tensor position_ids, Tensor offsets,
          Tensor cu_seqlens, Tensor q_norm, Tensor k_norm, str style, double base = 10000.0,
          double[] frequencies = {}, int64_t rotary_dim = -1, double scale = 1.0,
          int64_t offset = 0, int64_t[] mrope_sections = {}, double norm_eps = 1e-6,
          bool mrope_interleaved = false)
  output : Tensor(out_q), Tensor(out_k)
  optional : k, inv_freq, position_ids, offsets, cu_seqlens, q_norm, k_norm, out_k
  infer_meta :
    func : FusedRopeInferMeta
  kernel :
    func : fused_rope
    data_type : q, k
  data_transform :
    skip_transform : inv_freq, offsets
  dynamic_attrs : offset
  learnable : inv_freq
  linear_in : q, k
  sharding :
    batch_size :
      0 : q, k, offsets, out_q, out_k
      -2 : position_ids
    num_heads :
      2 : q, k, out_q, out_k
    broadcasts : position_ids, offsets
  backward : fused_rope_grad
  doc : |
    Rotate q and k by their positions, with no sin and cos tables and an optional RMSNorm first.

    Pair i of a head rotates by `position * inv_freq[i]`. The angle is reduced in float64, so long
    contexts lose no accuracy.

    Args:
        q: `[batch_size, seq_len, num_heads, head_dim]`.
        k: `[batch_size, seq_len, num_kv_heads, head_dim]`, or None.
        style: `"half"` pairs channels (i, i + rotary_dim / 2), as Hugging Face's Llama does.
            `"interleaved"` pairs (2i, 2i + 1), as GPT-J does.
        base: Without `inv_freq`, `inv_freq[i] = base ** (-2 * i / rotary_dim)`.
        inv_freq: `[rotary_dim / 2]`: a NumPy array or a list, which keeps float64 precision, or a
            float32 or float64 tensor on q's device or the CPU. If it needs a gradient, the call runs
            in the framework's own ops. See `rope_frequencies`.
        rotary_dim: How many leading channels rotate; the others pass through. By default twice the
            length of `inv_freq`, else `head_dim`.
        scale: Multiplies sin and cos.
        position_ids: `[batch_size, seq_len]`, int32 or int64; with `mrope_sections`,
            `[num_axes, batch_size, seq_len]`. A batch_size of 1 broadcasts. By default each
            sequence counts from 0.
        offset: Added to the positions: an int, or `[num_sequences]` as a tensor or a list.
        cu_seqlens: `[num_sequences + 1]`, int32 or int64: the bounds of the sequences packed along
            seq_len. batch_size must be 1.
        mrope_sections: How many pairs follow each axis of `position_ids`, in order. At most 4 axes.
        mrope_interleaved: Whether the axes take turns, as in Qwen3-VL: pair i follows axis
            `i % num_axes` until that axis has its number of pairs, and all other pairs follow axis 0.
        q_norm: `[head_dim]` RMSNorm weights, applied to each head of q before the rotation. They may
            have any floating-point dtype, and get a gradient.
        k_norm: The same for k.
        norm_eps: Added to the mean square in both norms.

    Returns:
        q: `[batch_size, seq_len, num_heads, head_dim]`.
        k: `[batch_size, seq_len, num_kv_heads, head_dim]`, or None without k.

- op : fused_rotary_position_embedding
  args : (Tensor q, Tensor k, Tensor v, Tensor sin, Tensor cos, Tensor position_ids,
          bool use_neox_rotary_style = true, bool time_major = false,
          double rotary_emb_base = 10000.0)
  output : Tensor(out_q), Tensor(out_k), Tensor(out_v)
  optional : k, v, sin, cos, position_ids, out_k, out_v
  infer_meta :
    func : FusedRotaryPositionEmbeddingInferMeta
  kernel :
    func : fused_rotary_position_embedding
    data_type : q, k, v
  learnable : sin, cos
  linear_in : q, k, v
  sharding :
    batch_size :
      1 if time_major else 0 : q, k, v, out_q, out_k, out_v
      0 : position_ids
      -4 : sin, cos
    num_heads :
      2 : q, k, v, out_q, out_k, out_v
    broadcasts : position_ids, sin, cos
  backward : fused_rotary_position_embedding_grad
  doc : |
    Rotate q, k and v by sin and cos tables: a drop-in for Paddle's function of this name.

    A pair of channels (a, b) rotates as `y_a = x_a cos_a - x_b sin_a`, `y_b = x_b cos_b + x_a sin_b`.
    Unless both tables are given, channel j at position p rotates by
    `p * rotary_emb_base ** (-2 * (j // 2) / head_dim)`; then `position_ids` and the half style
    raise AssertionError, as in Paddle. `fused_rope` does both without tables.

    Args:
        q: `[batch_size, seq_len, num_heads, head_dim]`.
        k: `[batch_size, seq_len, num_k_heads, head_dim]`, or None.
        v: `[batch_size, seq_len, num_v_heads, head_dim]`, or None. It is rotated too.
        sin: `[table_len, rotary_dim]`, `[batch_size, table_len, rotary_dim]` or
            `[batch_size, table_len, 1, rotary_dim]`, of any floating-point dtype. A batch_size of 1
            broadcasts. Channels from rotary_dim on pass through. If it needs a gradient, the call
            runs in the framework's own ops.
        cos: Like sin.
        position_ids: `[batch_size, seq_len]`, int32 or int64, also with `time_major`: each token's
            row in the tables. A batch_size of 1 broadcasts. By default token t takes row t.
        use_neox_rotary_style: True pairs channels (2i, 2i + 1), False (i, i + rotary_dim / 2).
            This is Paddle's meaning, and the opposite of "NeoX style" in other libraries.
        time_major: Whether the first two axes of q, k, v and the results are swapped.
        rotary_emb_base: The base of the frequencies when there are no tables.

    Returns:
        q: Like q.
        k: Like k, or None without k.
        v: Like v, or None without v.

- op : fused_rwkv7_gates
  args : (Tensor x_w, Tensor x_a, Tensor x_g, Tensor w0, Tensor w1, Tensor w2, Tensor a0, Tensor a1,
          Tensor a2, Tensor g1, Tensor g2, Tensor x_v, Tensor v, Tensor v_first, Tensor v0,
          Tensor v1, Tensor v2)
  output : Tensor(w), Tensor(rate), Tensor(g), Tensor(out_v)
  optional : x_v, v, v_first, v0, v1, v2, out_v
  learnable : x_w, x_a, x_g, w0, w1, w2, a0, a1, a2, g1, g2, x_v, v, v_first, v0, v1, v2
  infer_meta :
    func : FusedRwkv7GatesInferMeta
  kernel :
    func : fused_rwkv7_gates
    data_type : x_w
  sharding :
    batch_size :
      0 : x_w, x_a, x_g, x_v, v, v_first, w, rate, g, out_v
    seq_len :
      1 : x_w, x_a, x_g, x_v, v, v_first, w, rate, g, out_v
  doc : |
    Run all of RWKV-7's low-rank branches in two launches, for decoding.

    It is made for up to about a hundred tokens; with more, the framework's products are faster. A
    call that needs a gradient runs in the framework's own ops.

    Args:
        x_w: `[batch_size, seq_len, channels]`, as `fused_token_shift` gives it. So are x_a and x_g.
        w0: `[channels]` or `[1, 1, channels]`, of any floating-point dtype. So is a0.
        w1: `[channels, rank]`, of x_w's dtype. So are a1 and g1, each with its own rank.
        w2: `[rank, channels]`, of x_w's dtype. So are a2 and g2.
        x_v: Like x_w. It comes with v and v_first, which are like it, and with v0, v1 and v2. A
            model's first block has none of them.

    Returns:
        w: `w0 + tanh(x_w @ w1) @ w2`.
        rate: `a0 + x_a @ a1 @ a2`, for `fused_rwkv7_key` with `rate_is_logit`.
        g: `sigmoid(x_g @ g1) @ g2`.
        v: `v + (v_first - v) * sigmoid(v0 + x_v @ v1 @ v2)`, or None.

- op : fused_rwkv7_key
  args : (Tensor k, Tensor rate, Tensor k_k, Tensor k_a, bool rate_is_logit = false)
  output : Tensor(out_k), Tensor(a), Tensor(b)
  infer_meta :
    func : FusedRwkv7KeyInferMeta
  kernel :
    func : fused_rwkv7_key
    data_type : k
  sharding :
    batch_size :
      0 : k, rate, out_k, a, b
    seq_len :
      1 : k, rate, out_k, a, b
    num_heads :
      2 : k, rate, out_k, a, b
      0 : k_k, k_a
  backward : fused_rwkv7_key_grad
  doc : |
    Prepare RWKV-7's k, a and b for `generalized_delta_rule`, in one pass.

    With `kk = k * k_k / max(norm(k * k_k), 1e-12)` for each head, the results are
    `k * (1 + (rate - 1) * k_a)`, `-kk` and `kk * rate`.

    Args:
        k: `[batch_size, seq_len, num_heads, head_dim]`.
        rate: Like k: the in-context learning rate, after its sigmoid.
        k_k: `[num_heads, head_dim]`, of any floating-point dtype.
        k_a: Like k_k.
        rate_is_logit: Whether the op applies that sigmoid itself.

    Returns:
        k: Like k.
        a: Like k.
        b: Like k.

- op : fused_rwkv7_output
  args : (Tensor y, Tensor r, Tensor k, Tensor v, Tensor g, Tensor r_k, Tensor weight, Tensor bias,
          double eps = 64e-5)
  output : Tensor(out)
  infer_meta :
    func : FusedRwkv7OutputInferMeta
  kernel :
    func : fused_rwkv7_output
    data_type : y
  sharding :
    batch_size :
      0 : y, r, k, v, g, out
    seq_len :
      1 : y, r, k, v, g, out
    num_heads :
      2 : y, r, k, v, g, out
      0 : r_k, weight, bias
  backward : fused_rwkv7_output_grad
  doc : |
    Compute RWKV-7's `(GroupNorm(y) + sum(r * k * r_k) * v) * g`, in one pass.

    The norm and the sum are over each head.

    Args:
        y: `[batch_size, seq_len, num_heads, head_dim]`, from `generalized_delta_rule`.
        r: Like y.
        k: Like y, from `fused_rwkv7_key`.
        v: Like y.
        g: Like y: the gate.
        r_k: `[num_heads, head_dim]`, of any floating-point dtype.
        weight: Like r_k: the norm's scale.
        bias: Like r_k: the norm's shift.
        eps: Added to the variance.

    Returns:
        out: Like y.

- op : fused_rwkv7_value
  args : (Tensor v, Tensor v_first, Tensor logit, Tensor v0)
  output : Tensor(out)
  infer_meta :
    func : FusedRwkv7ValueInferMeta
  kernel :
    func : fused_rwkv7_value
    data_type : v
  sharding :
    batch_size :
      0 : v, v_first, logit, out
    seq_len :
      1 : v, v_first, logit, out
    num_heads :
      2 : v, v_first, logit, out
      0 : v0
  backward : fused_rwkv7_value_grad
  doc : |
    Compute RWKV-7's value residual, `v + (v_first - v) * sigmoid(v0 + logit)`, in one pass.

    Args:
        v: `[batch_size, seq_len, num_heads, head_dim]`.
        v_first: Like v: the first block's v.
        logit: Like v.
        v0: `[num_heads, head_dim]`, of any floating-point dtype.

    Returns:
        out: Like v.

- op : fused_squared_relu
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    func : FusedSquaredReluInferMeta
  kernel :
    func : fused_squared_relu
    data_type : x
  sharding :
    batch_size :
      -3 : x, out
    seq_len :
      -2 : x, out
    channels :
      -1 : x, out
  backward : fused_squared_relu_grad
  doc : |
    Compute `relu(x) ** 2` in one pass.

    Args:
        x: `[..., channels]`.

    Returns:
        out: Like x.

- op : fused_token_shift
  args : (Tensor x, Tensor mu0, Tensor mu1, Tensor mu2, Tensor mu3, Tensor mu4, Tensor mu5,
          Tensor previous, Tensor mask, Tensor cu_seqlens)
  output : Tensor(last), Tensor(out0), Tensor(out1), Tensor(out2), Tensor(out3), Tensor(out4),
           Tensor(out5)
  optional : mu1, mu2, mu3, mu4, mu5, previous, mask, cu_seqlens, out1, out2, out3, out4, out5
  added : mask
  pool : (previous -> last)
  serving : has_initial_state, snapshot_every, save_indices
  infer_meta :
    func : FusedTokenShiftInferMeta
  kernel :
    func : fused_token_shift
    data_type : x
  sharding :
    batch_size :
      0 : x, previous, mask, last, out0, out1, out2, out3, out4, out5
    channels :
      -1 : x, mu0, mu1, mu2, mu3, mu4, mu5, previous, last, out0, out1, out2, out3, out4, out5
  backward : fused_token_shift_grad
  doc : |
    Mix each token with the one before, as `x + (x_prev - x) * mu`, for up to six mu in one pass.

    Args:
        x: `[batch_size, seq_len, channels]`.
        mu: `[channels]` or `[1, 1, channels]`, of any floating-point dtype, or a list of up to six.
        previous: `[num_sequences, channels]`, of any floating-point dtype: the token before each
            sequence. By default zeros.
        cu_seqlens: `[num_sequences + 1]`, as in `generalized_delta_rule`.
        mask: `[batch_size, seq_len]`, of bools or numbers. Where it is 0 the token is skipped, so that
            the next one is mixed with the one before it, and the outputs are 0.
        state_indices: `[num_sequences]`, int32 or int64: each sequence's row of previous, which is
            then a pool that is updated in place. At -1 the sequence is skipped.
        has_initial_state: `[num_sequences]`: where it is false, the sequence starts from zeros.
        snapshot_every: A multiple of 64, which adds a last result: the state after each whole
            stretch of this many tokens. With any of these three the op has no gradient.
        save_indices: `[batch_size, seq_len]`, with `state_indices` and up to 8 tokens: each token is
            written to its row here instead, or at -1 nowhere.
        sequence_group: A process group, or in JAX an axis name of `shard_map`, whose ranks each hold
            one stretch of every row, in rank order. The first rank's `previous` is that of the
            whole sequence, and each rank returns the last token up to its own stretch's end.

    Returns:
        mixed: Like x, or for a list of mu a tuple of these.
        last: `[num_sequences, channels]`: each sequence's last token, which is the next call's
            `previous`.

- op : fused_trapezoid_weights
  args : (Tensor trap, Tensor dt, Tensor cu_seqlens)
  output : Tensor(factor), Tensor(gamma)
  optional : cu_seqlens
  infer_meta :
    func : FusedTrapezoidWeightsInferMeta
  kernel :
    func : fused_trapezoid_weights
    data_type : dt
  sharding :
    batch_size :
      0 : trap, dt, factor, gamma
    num_heads :
      1 : trap, dt, factor, gamma
  backward : fused_trapezoid_weights_grad
  doc : |
    Compute the weights of Mamba-3's trapezoid rule, in one pass.

    With `lam = sigmoid(trap)`, `gamma[t] = lam[t] * dt[t]` and
    `factor[t] = gamma[t] + (1 - lam[t + 1]) * dt[t + 1]`. A sequence's last token has no second term.

    Args:
        trap: `[batch_size, num_heads, seq_len]`, before its sigmoid.
        dt: Like trap. The two may differ in dtype.
        cu_seqlens: `[num_sequences + 1]`, as in `fused_mamba3_scan`.

    Returns:
        factor: Like dt.
        gamma: Like dt.

- op : generalized_delta_rule
  args : (Tensor r, Tensor w, Tensor k, Tensor v, Tensor a, Tensor b, Tensor initial_state,
          Tensor mask, Tensor cu_seqlens, bool output_final_state = true, bool head_first = false,
          str decay = "double_exp", double scale = 1.0, bool save = true)
  output : Tensor(y), Tensor(final_state), Tensor(saved)
  optional : initial_state, mask, cu_seqlens, final_state, saved
  intermediate : saved
  pool : (initial_state -> final_state)
  serving : has_initial_state, snapshot_every
  summary : final_state
  infer_meta :
    func : GeneralizedDeltaRuleInferMeta
  kernel :
    func : generalized_delta_rule
    data_type : r
  save_attr : save
  sharding :
    batch_size :
      0 : r, w, k, v, a, b, initial_state, mask, y, final_state, saved
    num_heads :
      1 if head_first else -2 : r, w, k, v, a, b, y
      1 : initial_state, final_state, saved
    broadcasts : initial_state
  backward : generalized_delta_rule_grad
  doc : |
    Run RWKV-7's recurrence, the generalized delta rule, over whole sequences.

    For each head and token, with a decay d for each key channel,
    `S = S * d + outer(S @ a, b) + outer(v, k)` and then `y = scale * (S @ r)`. All six inputs and the
    initial state get gradients. Without `cu_seqlens`, num_sequences is batch_size.

    Args:
        r: `[batch_size, seq_len, num_heads, key_dim]`.
        w: Like r. It may also be float32 beside a half r.
        k: Like r.
        v: `[batch_size, seq_len, num_heads, value_dim]`.
        a: Like r.
        b: Like r.
        initial_state: `[num_sequences, num_heads, value_dim, key_dim]`, or None for zeros. One row
            broadcasts. States are float32, or float64 beside a float64 r.
        output_final_state: Whether to return the state too.
        head_first: Whether seq_len and num_heads are swapped in the six inputs and in y.
        chunk_size: Ignored.
        mask: `[batch_size, seq_len]` or `[batch_size, seq_len, 1, 1]`, of bools or numbers. Where it
            is 0 the inputs are ignored, the state stays and y is 0.
        decay: What w is. `"double_exp"`: `d = exp(-exp(w))`. `"log"`: `d = exp(w)`. `"logit"`:
            `d = exp(-exp(-0.5) * sigmoid(w))`.
        scale: Multiplies y.
        cu_seqlens: `[num_sequences + 1]`, int32 or int64: the bounds of the sequences packed along
            seq_len. batch_size must be 1.
        save: Whether to keep checkpoints for a backward pass, which otherwise computes them again.
            By default, whenever an input needs a gradient and the chunked kernel may run.
        state_indices: `[num_sequences]`, int32 or int64: each sequence's row of initial_state, which is
            then a pool that is updated in place. At -1 the sequence is skipped.
        has_initial_state: `[num_sequences]`: where it is false, the sequence starts from zeros.
        snapshot_every: A multiple of 64, which adds a last result: the state after each whole
            stretch of this many tokens. With any of these three the op has no gradient.
        sequence_group: A process group, or in JAX an axis name of `shard_map`, whose ranks each hold
            one stretch of every row, in rank order. The first rank's initial state is that of the
            whole sequence, and each rank returns the state after its own stretch.

    Returns:
        y: Like v. Without `output_final_state` it is returned alone.
        state: `[num_sequences, num_heads, value_dim, key_dim]`, after each sequence's last token.

- op : generalized_delta_rule_step
  args : (Tensor r, Tensor w, Tensor k, Tensor v, Tensor a, Tensor b, Tensor state,
          bool head_first = false, str decay = "double_exp", double scale = 1.0)
  output : Tensor(y), Tensor(new_state)
  pool : (state -> new_state)
  serving : save_indices
  added : save_indices
  infer_meta :
    func : GeneralizedDeltaRuleStepInferMeta
  kernel :
    func : generalized_delta_rule_step
    data_type : r
  sharding :
    batch_size :
      0 : r, w, k, v, a, b, state, y, new_state
    num_heads :
      1 if head_first else -2 : r, w, k, v, a, b, y
      1 : state, new_state
    broadcasts : state
  backward : generalized_delta_rule_step_grad
  doc : |
    Advance `generalized_delta_rule` by one token. The other arguments are that op's.

    Args:
        r: `[batch_size, num_heads, key_dim]`, or with an axis for a seq_len of 1. So are w, k, v, a
            and b, with value_dim for v.
        state: `[batch_size, num_heads, value_dim, key_dim]`. With `state_indices` it is a pool
            with any number of rows, which is updated in place.
        state_indices: `[batch_size]`, int32 or int64: each token's row in the pool. No row may
            come twice. At -1 no state changes and y is 0. With it the op has no gradient.
        save_indices: `[batch_size, seq_len]`, with `state_indices`: the step takes up to 8 tokens,
            and writes the state after each to these rows instead, or at -1 nowhere.

    Returns:
        y: Like v.
        state: The new state, or with `state_indices` the pool itself.

- op : gated_delta_rule
  args : (Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor A_log, Tensor dt_bias,
          Tensor initial_state, Tensor mask, Tensor cu_seqlens, bool output_final_state = false,
          bool default_scale = true, double scale = 1.0, bool use_qk_l2norm_in_kernel = false,
          str gate = "none", double lower_bound = 0.0, bool use_beta_sigmoid_in_kernel = false,
          bool allow_neg_eigval = false, bool state_v_first = false, bool save = true)
  output : Tensor(y), Tensor(final_state), Tensor(saved)
  optional : A_log, dt_bias, initial_state, mask, cu_seqlens, final_state, saved
  intermediate : saved
  pool : (initial_state -> final_state)
  serving : has_initial_state, snapshot_every
  summary : final_state
  infer_meta :
    func : GatedDeltaRuleInferMeta
  kernel :
    func : gated_delta_rule
    data_type : q
  save_attr : save
  sharding :
    batch_size :
      0 : q, k, v, g, beta, initial_state, mask, y, final_state, saved
    num_heads :
      2 : q, k, v, g, beta, y
      1 : initial_state, final_state, saved
      0 : A_log, dt_bias
    broadcasts : q, k
  backward : gated_delta_rule_grad
  doc : |
    Run the gated delta rule, the recurrence of Gated DeltaNet and KDA, over whole sequences.

    For each head and token, with a state S of `[key_dim, value_dim]`:

        S = exp(g)[:, None] * S
        S = S + outer(k, beta * (v - S.T @ k))
        y = scale * (S.T @ q)

    The arguments are those of flash-linear-attention's `chunk_gated_delta_rule` and `chunk_kda`. Every
    floating-point input but the mask gets a gradient. Without `cu_seqlens`, num_sequences is batch_size.

    Args:
        q: `[batch_size, seq_len, num_key_heads, key_dim]`. Head h uses key head
            `h // (num_heads / num_key_heads)`.
        k: Like q.
        v: `[batch_size, seq_len, num_heads, value_dim]`, of q's dtype.
        g: The logarithm of the decay, which may be -inf. `[batch_size, seq_len, num_heads]` for
            Gated DeltaNet, or `[batch_size, seq_len, num_heads, key_dim]` for KDA. It has q's dtype,
            or is float32 beside a half q.
        beta: `[batch_size, seq_len, num_heads]`, of q's dtype, or float32 beside a half q.
        scale: Multiplies y. By default `key_dim ** -0.5`.
        initial_state: `[num_sequences, num_heads, key_dim, value_dim]`, or None for zeros. States
            are float32, or float64 beside a float64 q.
        output_final_state: Whether to return the state.
        use_qk_l2norm_in_kernel: Whether to replace q and k by `x / sqrt(sum(x ** 2) + 1e-6)`.
        use_gate_in_kernel: Whether the logarithm of the decay is
            `-exp(A_log) * softplus(g + dt_bias)`. Without it the next three are ignored.
        A_log: `[num_heads]`, of any floating-point dtype, or None for zeros.
        dt_bias: `[num_heads]`, or for KDA `[num_heads * key_dim]` or `[num_heads, key_dim]`, of any
            floating-point dtype, or None for zeros.
        lower_bound: A negative number, which makes the gate
            `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
        use_beta_sigmoid_in_kernel: Whether beta is a logit.
        allow_neg_eigval: Whether to double that logit's sigmoid.
        state_v_first: Whether states end in `value_dim, key_dim`.
        mask: `[batch_size, seq_len]`, of bools or numbers. Where it is 0 the inputs are ignored, the
            state stays and y is 0.
        cu_seqlens: `[num_sequences + 1]`, int32 or int64: the bounds of the sequences packed along
            seq_len. batch_size must be 1.
        chunk_size: Ignored, as are `chunk_indices`, `cu_seqlens_cpu`, `safe_gate` and
            `disable_recompute`.
        state_indices: `[num_sequences]`, int32 or int64: each sequence's row of initial_state, which is
            then a pool that is updated in place. At -1 the sequence is skipped.
        has_initial_state: `[num_sequences]`: where it is false, the sequence starts from zeros.
        snapshot_every: A multiple of 64, which adds a last result: the state after each whole
            stretch of this many tokens. With any of these three the op has no gradient.
        sequence_group: A process group, or in JAX an axis name of `shard_map`, whose ranks each hold
            one stretch of every row, in rank order. The first rank's initial state is that of the
            whole sequence, and each rank returns the state after its own stretch.

    Returns:
        y: Like v.
        state: Like initial_state, after each sequence's last token, or None.

- op : gated_delta_rule_step
  args : (Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor A_log, Tensor dt_bias,
          Tensor state, bool per_channel = false, bool default_scale = true, double scale = 1.0,
          bool use_qk_l2norm_in_kernel = false, str gate = "none", double lower_bound = 0.0,
          bool use_beta_sigmoid_in_kernel = false, bool allow_neg_eigval = false,
          bool state_v_first = false)
  output : Tensor(y), Tensor(new_state)
  optional : A_log, dt_bias
  pool : (state -> new_state)
  serving : save_indices
  infer_meta :
    func : GatedDeltaRuleStepInferMeta
  kernel :
    func : gated_delta_rule_step
    data_type : q
  sharding :
    batch_size :
      0 : q, k, v, g, beta, state, y, new_state
    num_heads :
      -2 : q, k, v, y
      -2 if per_channel else -1 : g
      -1 : beta
      1 : state, new_state
      0 : A_log, dt_bias
    broadcasts : q, k
  backward : gated_delta_rule_step_grad
  doc : |
    Advance `gated_delta_rule` by one token. The other arguments are that op's.

    Args:
        q: `[batch_size, num_key_heads, key_dim]`, or with an axis for a seq_len of 1. k, v, g and
            beta have that axis if q has it.
        state: `[batch_size, num_heads, key_dim, value_dim]`, or with `state_v_first` ending in
            `value_dim, key_dim`. With `state_indices` it is a pool with any number of rows, which is
            updated in place.
        state_indices: `[batch_size]`, int32 or int64: each token's row in the pool. No row may
            come twice. At -1 no state changes and y is 0. With it the op has no gradient.
        save_indices: `[batch_size, seq_len]`, with `state_indices`: the step takes up to 8 tokens,
            and writes the state after each to these rows instead, or at -1 nowhere.

    Returns:
        y: Like v.
        state: The new state, or with `state_indices` the pool itself.

- op : causal_conv1d
  args : (Tensor x, Tensor weight, Tensor bias, Tensor initial_state, Tensor mask,
          Tensor cu_seqlens, str activation = "none", bool output_final_state = false)
  output : Tensor(y), Tensor(final_state)
  optional : bias, initial_state, mask, cu_seqlens, final_state
  pool : (initial_state -> final_state)
  serving : has_initial_state, snapshot_every
  infer_meta :
    func : CausalConv1dInferMeta
  kernel :
    func : causal_conv1d
    data_type : x
  sharding :
    batch_size :
      0 : x, initial_state, mask, y, final_state
    channels :
      2 : x, y
      1 : initial_state, final_state
      0 : weight, bias
  backward : causal_conv1d_grad
  doc : |
    Convolve each channel with its own short filter, which sees no later token.

        y[t] = activation(bias + sum(weight[:, i] * x[t - width + 1 + i] for i in range(width)))

    Without `cu_seqlens`, num_sequences is batch_size.

    Args:
        x: `[batch_size, seq_len, channels]`, with any strides.
        weight: `[channels, width]`, of any floating-point dtype. width is 1 to 8.
        bias: `[channels]`, of any floating-point dtype, or None.
        activation: None or "silu".
        initial_state: `[num_sequences, channels, width - 1]`, of x's dtype: the inputs before each
            sequence, oldest first. None stands for zeros.
        output_final_state: Whether to return the state.
        mask: `[batch_size, seq_len]`, of bools or numbers. Where it is 0 the token does not enter
            the window, and y is 0.
        cu_seqlens: `[num_sequences + 1]`, int32 or int64: the bounds of the sequences packed along
            seq_len. batch_size must be 1.
        state_indices: `[num_sequences]`, int32 or int64: each sequence's row of initial_state, which is
            then a pool that is updated in place. At -1 the sequence is skipped.
        has_initial_state: `[num_sequences]`: where it is false, the sequence starts from zeros.
        snapshot_every: A multiple of 64, which adds a last result: the state after each whole
            stretch of this many tokens. With any of these three the op has no gradient.
        sequence_group: A process group, or in JAX an axis name of `shard_map`, whose ranks each hold
            one stretch of every row, in rank order. The first rank's initial state is that of the
            whole sequence, and each rank returns the state after its own stretch.

    Returns:
        y: Like x.
        state: Like initial_state, after each sequence's last token, or None.

- op : causal_conv1d_step
  args : (Tensor x, Tensor weight, Tensor bias, Tensor state, str activation = "none")
  output : Tensor(y), Tensor(new_state)
  optional : bias
  pool : (state -> new_state)
  serving : save_indices
  infer_meta :
    func : CausalConv1dStepInferMeta
  kernel :
    func : causal_conv1d_step
    data_type : x
  sharding :
    batch_size :
      0 : x, state, y, new_state
    channels :
      -1 : x, y
      1 : state, new_state
      0 : weight, bias
  backward : causal_conv1d_step_grad
  doc : |
    Advance `causal_conv1d` by one token. The other arguments are that op's.

    Args:
        x: `[batch_size, channels]` or `[batch_size, 1, channels]`.
        state: `[batch_size, channels, width - 1]`, of x's dtype. With `state_indices` it is a pool
            with any number of rows, which is updated in place.
        state_indices: `[batch_size]`, int32 or int64: each token's row in the pool. No row may
            come twice. At -1 no state changes and y is 0. With it the op has no gradient.
        save_indices: `[batch_size, seq_len]`, with `state_indices`: the step takes up to 8 tokens,
            and writes the state after each to these rows instead, or at -1 nowhere.

    Returns:
        y: Like x.
        state: The new state, or with `state_indices` the pool itself.

- op : fused_gated_rms_norm
  args : (Tensor x, Tensor gate, Tensor weight, double eps = 1e-6, str activation = "silu",
          bool norm_before_gate = true, int64_t group_size = 0)
  output : Tensor(out)
  infer_meta :
    func : FusedGatedRmsNormInferMeta
  kernel :
    func : fused_gated_rms_norm
    data_type : x
  sharding :
    batch_size :
      -4 : x, gate, out
    seq_len :
      -3 : x, gate, out
    rows :
      -2 : x, gate, out
  backward : fused_gated_rms_norm_grad
  doc : |
    Compute `norm(x) * weight * activation(gate)` in one pass.

    `norm(x)` is `x / sqrt(mean(x ** 2) + eps)` over the last axis, or over each group of it.

    Args:
        x: `[..., channels]`.
        gate: Like x.
        weight: `[channels]`, of any floating-point dtype.
        eps: Added to the mean square.
        activation: "silu" or "sigmoid".
        norm_before_gate: If false, the result is `norm(x * activation(gate)) * weight`.
        group_size: The number of consecutive channels that share a norm, which must divide
            channels. None or 0 stands for all.

    Returns:
        out: Like x.

- op : fused_add_norm
  args : (Tensor x, Tensor residual, Tensor weight, Tensor bias, double eps = 1e-5,
          bool rms = false)
  output : Tensor(out), Tensor(total)
  optional : bias
  infer_meta :
    func : FusedAddNormInferMeta
  kernel :
    func : fused_add_norm
    data_type : x
  sharding :
    batch_size :
      -3 : x, residual, out, total
    seq_len :
      -2 : x, residual, out, total
  backward : fused_add_norm_grad
  doc : |
    Add a block's output to the residual stream, and normalise the sum for the next, in one pass.

    Args:
        x: `[..., channels]`.
        residual: Like x, or in float32 beside a half x.
        weight: `[channels]`, of any floating-point dtype.
        bias: Like weight.
        eps: Added to the variance, or to the mean square.
        rms: Whether it is an RMS norm, which does not subtract the mean, instead of a layer norm.

    Returns:
        out: `norm(total) * weight + bias`, like x.
        total: `residual + x`, like residual.
