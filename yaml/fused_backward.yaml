# The backward ops, in alphabetical order. Each also receives all attributes of its forward op.

- backward_op : fused_gru_grad
  forward : fused_gru
  args : (Tensor x, Tensor weight_ih, Tensor weight_hh, Tensor bias_ih, Tensor bias_hh,
          Tensor initial_h, Tensor sequence_length, Tensor y, Tensor saved, Tensor y_grad,
          Tensor h_grad)
  output : Tensor(x_grad), Tensor(weight_ih_grad), Tensor(weight_hh_grad), Tensor(bias_ih_grad),
           Tensor(bias_hh_grad), Tensor(initial_h_grad)
  infer_meta :
    func : FusedGruGradInferMeta
  kernel :
    func : fused_gru_grad
    data_type : x

- backward_op : fused_lstm_grad
  forward : fused_lstm
  args : (Tensor x, Tensor weight_ih, Tensor weight_hh, Tensor bias_ih, Tensor bias_hh,
          Tensor initial_h, Tensor initial_c, Tensor sequence_length, Tensor weight_ho, Tensor y,
          Tensor saved, Tensor y_grad, Tensor h_grad, Tensor c_grad, Tensor cells_grad)
  output : Tensor(x_grad), Tensor(weight_ih_grad), Tensor(weight_hh_grad), Tensor(bias_ih_grad),
           Tensor(bias_hh_grad), Tensor(initial_h_grad), Tensor(initial_c_grad),
           Tensor(weight_ho_grad)
  infer_meta :
    func : FusedLstmGradInferMeta
  kernel :
    func : fused_lstm_grad
    data_type : x

- backward_op : fused_qkv_rope_grad
  forward : fused_qkv_rope
  args : (Tensor qkv, Tensor inv_freq, Tensor position_ids, Tensor offsets, Tensor cu_seqlens,
          Tensor q_norm, Tensor k_norm, Tensor out_q_grad, Tensor out_k_grad, Tensor out_v_grad)
  output : Tensor(qkv_grad), Tensor(q_norm_grad), Tensor(k_norm_grad)
  only_with :
    qkv : q_norm, k_norm
  infer_meta :
    func : FusedQkvRopeGradInferMeta
  kernel :
    func : fused_qkv_rope_grad
    data_type : out_q_grad, out_k_grad, out_v_grad

- backward_op : fused_rope_grad
  forward : fused_rope
  args : (Tensor q, Tensor k, Tensor inv_freq, Tensor position_ids, Tensor offsets,
          Tensor cu_seqlens, Tensor q_norm, Tensor k_norm, Tensor out_q_grad, Tensor out_k_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(q_norm_grad), Tensor(k_norm_grad)
  optional : q_grad, k_grad
  only_with :
    q : q_norm
    k : k_norm
  infer_meta :
    func : FusedRopeGradInferMeta
  kernel :
    func : fused_rope_grad
    data_type : out_q_grad, out_k_grad

- backward_op : fused_rotary_position_embedding_grad
  forward : fused_rotary_position_embedding
  args : (Tensor sin, Tensor cos, Tensor position_ids, Tensor out_q_grad, Tensor out_k_grad,
          Tensor out_v_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad)
  optional : q_grad, k_grad, v_grad
  infer_meta :
    func : FusedRotaryPositionEmbeddingGradInferMeta
  kernel :
    func : fused_rotary_position_embedding_grad
    data_type : out_q_grad, out_k_grad, out_v_grad
