"""The code of `transformers` 5.17.0 and 5.27.1 that SeqFuse reproduces, by `functions.digest`.

Add a digest only after reading that function, and running the tests on its version.
"""

DIGESTS = {
    "BailingHybridDeltaAttention.forward": ["ce3eb577328e"],
    "BailingHybridForgetGate.forward": ["8cafc8829c5b"],
    "Glm5NextTextForgetGate.forward": ["5e256df08ac2"],
    "KimiLinearDeltaAttention.forward": ["471a9ecb4644", "130e140f1e4f"],
    "KimiLinearForgetGate.forward": ["2dd5affcf67d"],
    "LinearAttentionLayer.update_conv_state": ["62fc1ce93001", "1f9dab6110c2"],
    "LinearAttentionLayer.update_recurrent_state": ["d00d90e45a43", "3d5a688c9f8d"],
    "OlmoHybridGatedDeltaNet.forward": ["edfead1886d8", "60685afb9906"],
    "Qwen3Next.fix_query_key_value_ordering": ["d49d1aeb453d"],
    "Qwen3NextGatedDeltaNet.forward": ["8da02bcea4cf", "4fd1ea55dba3"],
    "Qwen3_5GatedDeltaNet.forward": ["c3fe89d47040", "e65b18cb7332"],
    "RMSNormGated.forward": ["2633f2aba112", "77569ab368b7"],
    "apply_mask_to_padding_states": ["8e6771c1b219"],
    "apply_rotary_pos_emb": ["18c64b0263bd", "829fcd1c3aae", "ebf951e87f99", "6a0ed01f61f8"],
    "apply_rotary_pos_emb_interleave": ["e48c994c8a7a"],
    "apply_rotary_pos_emb_vision": ["8231b92fae36"],
    "causal_conv1d_fn": ["647172d2a2f5", "9dd0fc486650"],
    "causal_conv1d_forward": ["c76127424801"],
    "causal_conv1d_update": ["88b0c9993ea0"],
    "chunk_kimi_delta_attention": ["e42cd30deaab"],
    "l2norm": ["0a894ab6fe8b", "dd10a54fa7b6"],
    "recurrent_kimi_delta_attention": ["73d2cf277fab"],
    "rotate_half": ["eda9fae564bb"],
    "torch_chunk_gated_delta_rule": ["a4a1c758f4e3", "4235550c9775"],
    "torch_recurrent_gated_delta_rule": ["852138c07e9a", "5e9ec12362b0"],
}
