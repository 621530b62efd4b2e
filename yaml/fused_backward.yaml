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

- backward_op : fused_mamba2_scan_grad
  forward : fused_mamba2_scan
  args : (Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor D, Tensor z, Tensor dt_bias,
          Tensor initial_states, Tensor mask, Tensor cu_seqlens, Tensor saved, Tensor y_grad,
          Tensor final_states_grad)
  output : Tensor(x_grad), Tensor(dt_grad), Tensor(A_grad), Tensor(B_grad), Tensor(C_grad),
           Tensor(D_grad), Tensor(z_grad), Tensor(dt_bias_grad), Tensor(initial_states_grad)
  infer_meta :
    func : FusedMamba2ScanGradInferMeta
  kernel :
    func : fused_mamba2_scan_grad
    data_type : x

- backward_op : fused_mamba2_step_grad
  forward : fused_mamba2_step
  args : (Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor D, Tensor z, Tensor dt_bias,
          Tensor state, Tensor y_grad, Tensor new_state_grad)
  output : Tensor(x_grad), Tensor(dt_grad), Tensor(A_grad), Tensor(B_grad), Tensor(C_grad),
           Tensor(D_grad), Tensor(z_grad), Tensor(dt_bias_grad), Tensor(state_grad)
  infer_meta :
    func : FusedMamba2StepGradInferMeta
  kernel :
    func : fused_mamba2_step_grad
    data_type : x

- backward_op : fused_mamba3_mimo_scan_grad
  forward : fused_mamba3_mimo_scan
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor mimo_v, Tensor mimo_z, Tensor mimo_out, Tensor angles, Tensor d,
          Tensor z, Tensor norm_weight, Tensor theta, Tensor s, Tensor k_prev, Tensor v_prev,
          Tensor mask, Tensor cu_seqlens,
          Tensor new_theta, Tensor new_s, Tensor new_k_prev, Tensor y_grad, Tensor new_theta_grad,
          Tensor new_s_grad, Tensor new_k_prev_grad, Tensor new_v_prev_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad), Tensor(adt_grad), Tensor(dt_grad),
           Tensor(trap_grad), Tensor(q_bias_grad), Tensor(k_bias_grad), Tensor(mimo_v_grad),
           Tensor(mimo_z_grad), Tensor(mimo_out_grad), Tensor(angles_grad), Tensor(d_grad),
           Tensor(z_grad), Tensor(norm_weight_grad), Tensor(theta_grad), Tensor(s_grad),
           Tensor(k_prev_grad), Tensor(v_prev_grad)
  infer_meta :
    func : FusedMamba3MimoScanGradInferMeta
  kernel :
    func : fused_mamba3_mimo_scan_grad
    data_type : v

- backward_op : fused_mamba3_mimo_step_grad
  forward : fused_mamba3_mimo_step
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor mimo_v, Tensor mimo_z, Tensor mimo_out, Tensor angles, Tensor d,
          Tensor z, Tensor norm_weight, Tensor theta, Tensor s, Tensor k_prev, Tensor v_prev,
          Tensor new_theta, Tensor new_s, Tensor new_k_prev, Tensor y_grad, Tensor new_theta_grad,
          Tensor new_s_grad, Tensor new_k_prev_grad, Tensor new_v_prev_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad), Tensor(adt_grad), Tensor(dt_grad),
           Tensor(trap_grad), Tensor(q_bias_grad), Tensor(k_bias_grad), Tensor(mimo_v_grad),
           Tensor(mimo_z_grad), Tensor(mimo_out_grad), Tensor(angles_grad), Tensor(d_grad),
           Tensor(z_grad), Tensor(norm_weight_grad), Tensor(theta_grad), Tensor(s_grad),
           Tensor(k_prev_grad), Tensor(v_prev_grad)
  infer_meta :
    func : FusedMamba3MimoStepGradInferMeta
  kernel :
    func : fused_mamba3_mimo_step_grad
    data_type : v

- backward_op : fused_mamba3_scan_grad
  forward : fused_mamba3_scan
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor angles, Tensor d, Tensor z, Tensor theta, Tensor s, Tensor k_prev,
          Tensor v_prev, Tensor mask, Tensor cu_seqlens, Tensor saved,
          Tensor new_theta, Tensor new_s, Tensor new_k_prev, Tensor y_grad, Tensor new_theta_grad,
          Tensor new_s_grad, Tensor new_k_prev_grad, Tensor new_v_prev_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad), Tensor(adt_grad), Tensor(dt_grad),
           Tensor(trap_grad), Tensor(q_bias_grad), Tensor(k_bias_grad), Tensor(angles_grad),
           Tensor(d_grad), Tensor(z_grad), Tensor(theta_grad), Tensor(s_grad), Tensor(k_prev_grad),
           Tensor(v_prev_grad)
  infer_meta :
    func : FusedMamba3ScanGradInferMeta
  kernel :
    func : fused_mamba3_scan_grad
    data_type : v

- backward_op : fused_mamba3_step_grad
  forward : fused_mamba3_step
  args : (Tensor q, Tensor k, Tensor v, Tensor adt, Tensor dt, Tensor trap, Tensor q_bias,
          Tensor k_bias, Tensor angles, Tensor d, Tensor z, Tensor theta, Tensor s, Tensor k_prev,
          Tensor v_prev,
          Tensor new_theta, Tensor new_s, Tensor new_k_prev, Tensor y_grad, Tensor new_theta_grad,
          Tensor new_s_grad, Tensor new_k_prev_grad, Tensor new_v_prev_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad), Tensor(adt_grad), Tensor(dt_grad),
           Tensor(trap_grad), Tensor(q_bias_grad), Tensor(k_bias_grad), Tensor(angles_grad),
           Tensor(d_grad), Tensor(z_grad), Tensor(theta_grad), Tensor(s_grad), Tensor(k_prev_grad),
           Tensor(v_prev_grad)
  infer_meta :
    func : FusedMamba3StepGradInferMeta
  kernel :
    func : fused_mamba3_step_grad
    data_type : v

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

- backward_op : fused_rnn_stack_grad
  forward : fused_rnn_stack
  args : (Tensor x, Tensor initial_h, Tensor initial_c, Tensor sequence_length, Tensor[8] weight_ih,
          Tensor[8] weight_hh, Tensor[8] bias_ih, Tensor[8] bias_hh, Tensor[8] weight_ho, Tensor y,
          Tensor saved, Tensor y_grad, Tensor h_grad, Tensor c_grad, Tensor cells_grad)
  output : Tensor(x_grad), Tensor(initial_h_grad), Tensor(initial_c_grad),
           Tensor[8](weight_ih_grad), Tensor[8](weight_hh_grad), Tensor[8](bias_ih_grad),
           Tensor[8](bias_hh_grad), Tensor[8](weight_ho_grad)
  infer_meta :
    func : FusedRnnStackGradInferMeta
  kernel :
    func : fused_rnn_stack_grad
    data_type : x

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

- backward_op : fused_rwkv7_key_grad
  forward : fused_rwkv7_key
  args : (Tensor k, Tensor rate, Tensor k_k, Tensor k_a, Tensor out_k_grad, Tensor a_grad,
          Tensor b_grad)
  output : Tensor(k_grad), Tensor(rate_grad), Tensor(k_k_grad), Tensor(k_a_grad)
  infer_meta :
    func : FusedRwkv7KeyGradInferMeta
  kernel :
    func : fused_rwkv7_key_grad
    data_type : k

- backward_op : fused_rwkv7_output_grad
  forward : fused_rwkv7_output
  args : (Tensor y, Tensor r, Tensor k, Tensor v, Tensor g, Tensor r_k, Tensor weight, Tensor bias,
          Tensor out_grad)
  output : Tensor(y_grad), Tensor(r_grad), Tensor(k_grad), Tensor(v_grad), Tensor(g_grad),
           Tensor(r_k_grad), Tensor(weight_grad), Tensor(bias_grad)
  infer_meta :
    func : FusedRwkv7OutputGradInferMeta
  kernel :
    func : fused_rwkv7_output_grad
    data_type : y

- backward_op : fused_token_shift_grad
  forward : fused_token_shift
  args : (Tensor x, Tensor mu0, Tensor mu1, Tensor mu2, Tensor mu3, Tensor mu4, Tensor mu5,
          Tensor previous, Tensor mask, Tensor cu_seqlens, Tensor last_grad, Tensor out0_grad,
          Tensor out1_grad, Tensor out2_grad, Tensor out3_grad, Tensor out4_grad, Tensor out5_grad)
  output : Tensor(x_grad), Tensor(mu0_grad), Tensor(mu1_grad), Tensor(mu2_grad), Tensor(mu3_grad),
           Tensor(mu4_grad), Tensor(mu5_grad), Tensor(previous_grad)
  infer_meta :
    func : FusedTokenShiftGradInferMeta
  kernel :
    func : fused_token_shift_grad
    data_type : x

- backward_op : fused_trapezoid_weights_grad
  forward : fused_trapezoid_weights
  args : (Tensor trap, Tensor dt, Tensor cu_seqlens, Tensor factor_grad, Tensor gamma_grad)
  output : Tensor(trap_grad), Tensor(dt_grad)
  infer_meta :
    func : FusedTrapezoidWeightsGradInferMeta
  kernel :
    func : fused_trapezoid_weights_grad
    data_type : dt

- backward_op : generalized_delta_rule_grad
  forward : generalized_delta_rule
  args : (Tensor r, Tensor w, Tensor k, Tensor v, Tensor a, Tensor b, Tensor initial_state,
          Tensor mask, Tensor cu_seqlens, Tensor saved, Tensor y_grad, Tensor final_state_grad)
  output : Tensor(r_grad), Tensor(w_grad), Tensor(k_grad), Tensor(v_grad), Tensor(a_grad),
           Tensor(b_grad), Tensor(initial_state_grad)
  infer_meta :
    func : GeneralizedDeltaRuleGradInferMeta
  kernel :
    func : generalized_delta_rule_grad
    data_type : r

- backward_op : generalized_delta_rule_step_grad
  forward : generalized_delta_rule_step
  args : (Tensor r, Tensor w, Tensor k, Tensor v, Tensor a, Tensor b, Tensor state, Tensor y_grad,
          Tensor new_state_grad)
  output : Tensor(r_grad), Tensor(w_grad), Tensor(k_grad), Tensor(v_grad), Tensor(a_grad),
           Tensor(b_grad), Tensor(state_grad)
  infer_meta :
    func : GeneralizedDeltaRuleStepGradInferMeta
  kernel :
    func : generalized_delta_rule_step_grad
    data_type : r

- backward_op : gated_delta_rule_grad
  forward : gated_delta_rule
  args : (Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor A_log, Tensor dt_bias,
          Tensor initial_state, Tensor mask, Tensor cu_seqlens, Tensor saved, Tensor y_grad,
          Tensor final_state_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad), Tensor(g_grad), Tensor(beta_grad),
           Tensor(A_log_grad), Tensor(dt_bias_grad), Tensor(initial_state_grad)
  infer_meta :
    func : GatedDeltaRuleGradInferMeta
  kernel :
    func : gated_delta_rule_grad
    data_type : q

- backward_op : gated_delta_rule_step_grad
  forward : gated_delta_rule_step
  args : (Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor A_log, Tensor dt_bias,
          Tensor state, Tensor y_grad, Tensor new_state_grad)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad), Tensor(g_grad), Tensor(beta_grad),
           Tensor(A_log_grad), Tensor(dt_bias_grad), Tensor(state_grad)
  infer_meta :
    func : GatedDeltaRuleStepGradInferMeta
  kernel :
    func : gated_delta_rule_step_grad
    data_type : q

- backward_op : causal_conv1d_grad
  forward : causal_conv1d
  args : (Tensor x, Tensor weight, Tensor bias, Tensor initial_state, Tensor mask,
          Tensor cu_seqlens, Tensor y_grad, Tensor final_state_grad)
  output : Tensor(x_grad), Tensor(weight_grad), Tensor(bias_grad), Tensor(initial_state_grad)
  infer_meta :
    func : CausalConv1dGradInferMeta
  kernel :
    func : causal_conv1d_grad
    data_type : x

- backward_op : causal_conv1d_step_grad
  forward : causal_conv1d_step
  args : (Tensor x, Tensor weight, Tensor bias, Tensor state, Tensor y_grad, Tensor new_state_grad)
  output : Tensor(x_grad), Tensor(weight_grad), Tensor(bias_grad), Tensor(state_grad)
  infer_meta :
    func : CausalConv1dStepGradInferMeta
  kernel :
    func : causal_conv1d_step_grad
    data_type : x

- backward_op : fused_gated_rms_norm_grad
  forward : fused_gated_rms_norm
  args : (Tensor x, Tensor gate, Tensor weight, Tensor out_grad)
  output : Tensor(x_grad), Tensor(gate_grad), Tensor(weight_grad)
  infer_meta :
    func : FusedGatedRmsNormGradInferMeta
  kernel :
    func : fused_gated_rms_norm_grad
    data_type : x

- backward_op : fused_add_norm_grad
  forward : fused_add_norm
  args : (Tensor weight, Tensor bias, Tensor out, Tensor total, Tensor out_grad, Tensor total_grad)
  output : Tensor(x_grad), Tensor(residual_grad), Tensor(weight_grad), Tensor(bias_grad)
  infer_meta :
    func : FusedAddNormGradInferMeta
  kernel :
    func : fused_add_norm_grad
    data_type : out
  no_need_buffer : out

- backward_op : fused_mamba3_split_grad
  forward : fused_mamba3_split
  args : (Tensor x, Tensor dt_bias, Tensor k_weight, Tensor q_weight, Tensor is_heavy_tail,
          Tensor q_grad, Tensor k_grad, Tensor adt_grad, Tensor dt_grad, Tensor trap_grad,
          Tensor angles_grad)
  output : Tensor(x_grad), Tensor(dt_bias_grad), Tensor(k_weight_grad), Tensor(q_weight_grad)
  infer_meta :
    func : FusedMamba3SplitGradInferMeta
  kernel :
    func : fused_mamba3_split_grad
    data_type : x

- backward_op : fused_rwkv7_value_grad
  forward : fused_rwkv7_value
  args : (Tensor v, Tensor v_first, Tensor logit, Tensor v0, Tensor out_grad)
  output : Tensor(v_grad), Tensor(v_first_grad), Tensor(logit_grad), Tensor(v0_grad)
  infer_meta :
    func : FusedRwkv7ValueGradInferMeta
  kernel :
    func : fused_rwkv7_value_grad
    data_type : v

- backward_op : fused_squared_relu_grad
  forward : fused_squared_relu
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta :
    func : FusedSquaredReluGradInferMeta
  kernel :
    func : fused_squared_relu_grad
    data_type : x
