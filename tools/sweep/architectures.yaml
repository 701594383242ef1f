# The MoE types that transformers and an MLX runtime both have, and compute alike. recipes.py explains the keys.

sizes:
  text:
    vocab_size: 320
    vocab_size_per_layer_input: 320
    unpadded_vocab_size: 320
    pad_token_id: 0
    bos_token_id: 0
    eos_token_id: 0
    max_position_embeddings: 512
    num_hidden_layers: 4
    n_layers: 4
    first_k_dense_replace: 1
    num_dense_layers: 1
    hidden_size: 128
    d_model: 128
    ple_embed_dim: 128
    hc_lowrank: 64
    # Dense MLPs. Blocks of 128 leave a ragged edge.
    intermediate_size: 192
    intermediate_size_mlp: 192
    dense_intermediate_size: 192
    first_dense_intermediate_size: 192
    # Experts
    num_experts: 12
    num_local_experts: 12
    n_routed_experts: 12
    moe_num_experts: 12
    num_experts_per_tok: 3
    num_experts_per_token: 3
    top_k_experts: 3
    moe_k: 3
    moe_topk: 3
    n_group: 1
    topk_group: 1
    num_expert_group: 1
    moe_intermediate_size: 64
    moe_hidden_size: 64
    moe_shared_expert_intermediate_size: 64
    shared_expert_intermediate_size: 64
    shared_intermediate_size: 64
    share_expert_dim: 64
    # Attention
    num_attention_heads: 2
    num_key_value_heads: 2
    n_heads: 2
    head_dim: 64
    rotary_dim: 32
    num_sliding_attention_heads: 2
    swa_num_attention_heads: 2
    swa_num_key_value_heads: 2
    swa_head_dim: 64
    q_lora_rank: 64
    kv_lora_rank: 128
    qk_nope_head_dim: 64
    qk_rope_head_dim: 32
    v_head_dim: 32
    o_lora_rank: 64
    o_groups: 2
    index_n_heads: 2
    index_head_dim: 64
    index_topk: 512
    # Linear attention and Mamba
    linear_num_heads: 2
    linear_num_key_heads: 2
    linear_num_value_heads: 4
    linear_head_dim: 32
    linear_key_head_dim: 32
    linear_value_head_dim: 32
    mamba_n_heads: 8
    mamba_num_heads: 8
    mamba_head_dim: 32
    mamba_d_head: 32
    mamba_d_state: 32
    mamba_dt_rank: 32
    ssm_state_size: 32
    n_groups: 2
  tower:
    depth: 1
    num_layers: 1
    num_hidden_layers: 1
    encoder_layers: 1
    deepstack_visual_indexes: [0]
    hidden_size: 32
    intermediate_size: 32
    projection_intermediate_size: 32
    num_heads: 2
    num_attention_heads: 2
    num_key_value_heads: 2
    head_dim: 16
    out_hidden_size: 128
    text_hidden_size: 128
  wrapper:
    projector_hidden_size: 128
    merged_hidden_size: 512

# What --fp8 encodes: experts, attention projections, and LongCat's and Nemotron's other large matrices. Not towers.
block_fp8: '^(?!.*(vis|audio)).*((experts\.\d+\.\w+|moe\.\w+_(proj|linear)|(mlps\.\d|mixer)\.(gate|up|down|in|out)_proj|self_attn\.[qkvo]_proj)\.weight|experts\.(gate_up|down)_proj)$'

anchors:
  # The config derives head_dim from the latent sizes.
  - &latent {make: {text: {head_dim: unset}}}
  - &mrope
    rope_type: default
    rope_theta: 10000.0
    mrope_interleaved: true
    mrope_section: [3, 3, 2]
    partial_rotary_factor: 0.25
  - &qwen4
    rope_parameters: *mrope
    indexer_n_heads: 2
    indexer_kv_heads: 1
    indexer_head_dim: 64
    indexer_budget: 512
    indexer_compress_ratio: 4
  - &gemma_heads {global_head_dim: 64, num_global_key_value_heads: 2}
  - &gemma {<<: *gemma_heads, enable_moe_block: true, hidden_size_per_layer_input: 0, attention_k_eq_v: true}
  - &no_step_limit [0.0, 1.0e+9]

types:
  afmoe: {}
  bailing_hybrid:
    make: {text: {layer_group_size: 4, num_nextn_predict_layers: 0}}
    config:
      text:
        architectures: [BailingMoeV3ForCausalLM]
        num_experts_per_tok: 3
        n_group: 1
        max_position_embeddings: 512
        norm_topk_prob: true
        group_norm_size: 1
        moe_router_enable_expert_bias: true
        moe_shared_expert_intermediate_size: 64
    rename: {'(layers\.[012]\.attention)\.dense': '\1.o_proj'}
  cohere2_moe: {}
  dbrx:
    make:
      text:
        attn_config: {kv_n_heads: 2, clip_qkv: 8.0, rope_theta: 10000.0}
        ffn_config: {hidden_size: 128, ffn_hidden_size: 64, moe_num_experts: 12, moe_top_k: 3}
  deepseek_v2:
    make:
      text:
        head_dim: unset
        rope_parameters:
          rope_type: yarn
          rope_theta: 500.0
          factor: 8.0
          original_max_position_embeddings: 64
          beta_fast: 32.0
          beta_slow: 1.0
          mscale: 1.0
          mscale_all_dim: 1.0
  deepseek_v3: *latent
  deepseek_v32: *latent
  deepseek_v4:
    make:
      text:
        num_key_value_heads: 1
        qk_rope_head_dim: 32
        num_nextn_predict_layers: 0
        layer_types:
          [sliding_attention, heavily_compressed_attention, compressed_sparse_attention, compressed_sparse_attention]
    config: {text: {compress_ratios: [0, 128, 4, 4], num_hash_layers: 1}}
    rename:
      '^model\.hc_head\.hc_': hc_head_
      '^model\.embed_tokens': embed
      '^model\.': ''
      '\.attn\.norm\.': .attn.kv_norm.
  dots1:
    make: {text: {n_routed_experts: 12, n_shared_experts: 1}}
  ergo:
    config: {text: {head_dim: 64}}
  ernie4_5_moe:
    make: {text: {moe_layer_end_index: 3}}
    zero: e_score_correction_bias  # The runtimes drop it.
  exaone_moe:
    config: {text: {head_dim: 64, is_moe_layer: [false, true, true, true]}}
  flint:
    config: {text: {no_rope_layer_indices: [0, 1, 2]}}
  gemma4:
    make:
      text: *gemma
      vision:
        num_hidden_layers: 1
        hidden_size: 32
        intermediate_size: 32
        num_attention_heads: 2
        num_key_value_heads: 2
        head_dim: 16
        position_embedding_size: 16
    config: {text: *gemma_heads, top: {vocab_size: 320}}
  gemma4_text:
    make: {text: *gemma}
    config: {text: *gemma_heads}
  glm4_moe:
    make: {text: {head_dim: 64, use_qk_norm: true}}
  glm4_moe_lite: {}
  glm4v_moe:
    make:
      text:
        head_dim: 64
        rope_parameters: {rope_type: default, rope_theta: 10000.0, mrope_section: [4, 6, 6], partial_rotary_factor: 0.5}
    config: {text: {use_qk_norm: false}, vision: {model_type: glm4v_moe}}
  glm5_next:
    make:
      text:
        head_dim: unset
        qk_rope_head_dim: 0
        linear_head_dim: 64
        linear_attn_config: {num_heads: 2, head_dim: 64, short_conv_kernel_size: 4, gate_lower_bound: -5.0}
  glm_moe_dsa:
    <<: *latent
    config: {text: {topk_method: noaux_tc, scoring_func: sigmoid, moe_layer_freq: 1}}
  granitemoe: {}
  granitemoehybrid:
    make: {text: {layer_types: [mamba, attention, mamba, attention], position_embedding_type: nope}}
    config: {text: {layer_types: [mamba, attention, mamba, attention], time_step_limit: *no_step_limit}}
  hunyuan_v1_moe:
    # Every expert is active, because the runtimes normalise the top-k weights differently.
    make: {text: {moe_topk: 12, tie_word_embeddings: true}}
    config:
      text:
        model_type: hunyuan
        moe_topk: [12, 12, 12, 12]
        num_shared_expert: [1, 1, 1, 1]
        use_mixed_mlp_moe: true
        use_qk_norm: true
        use_cla: false
        cla_share_factor: 2
        rope_scaling: {type: dynamic, factor: 1.0, alpha: 1.0}
  inkling2:
    make: {vision: {intermediate_size: 128}}
    config: {text: {intermediate_size: 64}}
  inkling2_loop:
    make:
      text: {loop_layer_index_start: 1, loop_layer_index_end: 3, n_layers_per_attn_res_block: 1}
      vision: {intermediate_size: 128}
    config: {text: {intermediate_size: 64, loop_config: {core_start: 1, core_end: 3, num_passes: 3, gate_rank: 64}}}
  inkling_mm_model:
    make: {vision: {n_layers: 1, patch_size: 4}, audio: {n_mel_bins: 4, mel_vocab_size: 8}}
    config: {text: {intermediate_size: 64}}
  jamba:
    # Every expert is active, because the runtimes normalise the top-k weights and transformers doesn't.
    make: {text: {num_experts_per_tok: 12, attn_layer_period: 2, attn_layer_offset: 1, use_mamba_kernels: false}}
  kimi_k25:
    make: {text: {head_dim: unset}, top: {projection_hidden_size: 32}}
    config: {vision: {model_type: moonvit}}
    rename: {'language_model\.model\.blocks': language_model.model.layers, '^model\.mm_': mm_}
  kimi_linear:
    make: {text: {q_lora_rank: null}}
    config:
      text:
        rope_theta: 10000.0
        first_k_dense_replace: 1
        mla_use_nope: true
        linear_attn_config:
          {kda_layers: [1, 2, 3], full_attn_layers: [4], num_heads: 2, head_dim: 32, short_conv_kernel_size: 4}
    rename: {'layers\.0\.block_sparse_moe': layers.0.mlp}
  kolibri1:
    config: {text: {num_experts: 12}}
  laguna: {}
  lfm2_moe:
    make: {text: {layer_types: [conv, full_attention, conv, full_attention]}}
  llama4:
    make:
      text: {num_experts_per_tok: 1}
      vision: {intermediate_size: 128, vision_output_dim: 32, projector_input_dim: 32, projector_output_dim: 32}
    config: {vision: {rope_theta: 10000.0, vision_feature_layer: -1}}
  longcat_flash:
    make: {text: {num_layers: 2, zero_expert_num: 2, expert_ffn_hidden_size: 64, ffn_hidden_size: 192, head_dim: 32}}
    config: {text: {attention_method: MLA, zero_expert_type: identity, mla_scale_q_lora: true, mla_scale_kv_lora: true}}
  mellum:
    config: {text: {num_experts: 12}}
  mimo_v2_flash:
    make: {text: {num_attention_heads: 4, head_dim: 192, v_head_dim: 128}}
    config:
      text:
        topk_method: noaux_tc
        scoring_func: sigmoid
        n_shared_experts: null
        moe_layer_freq: [0, 1, 1, 1]
        hybrid_layer_pattern: [0, 0, 0, 1]
        add_swa_attention_sink_bias: true
        add_full_attention_sink_bias: false
        sliding_window_size: 128
        layernorm_epsilon: 1.0e-5
        rope_theta: 5.0e+6
        partial_rotary_factor: 0.334
        swa_rope_theta: 10000.0
        swa_num_attention_heads: 4
        swa_num_key_value_heads: 4
        swa_head_dim: 192
        swa_v_head_dim: 128
  minicpm5_moe:
    config: {text: {first_k_dense_replace: 1, use_gated_attention: true}}
  minimax_m2:
    config: {text: {shared_intermediate_size: 0, rotary_dim: 64}}
  minimax_m3_vl:
    make:
      text:
        mlp_layer_types: [dense, sparse, sparse, sparse]
        rope_parameters: {rope_type: default, rope_theta: 5.0e+6, partial_rotary_factor: 0.5}
  mistral3:
    make: {text: {model_type: mistral4, head_dim: unset}, vision: {model_type: pixtral}}
  mistral4:
    <<: *latent
    model_class: Mistral4ForCausalLM
  mistral_large4: {}
  mixtral: {}
  nemotron_h:
    make: {text: {num_hidden_layers: unset}}
    config:
      text:
        num_hidden_layers: 4
        hybrid_override_pattern: ME*-
        layers_block_type: unset
        time_step_limit: *no_step_limit
  olmoe: {}
  phimoe:
    make: {text: {num_experts_per_tok: 2, attention_bias: true, lm_head_bias: true}}
  qwen2_moe: {}
  qwen3_5_moe:
    make: {text: {rope_parameters: *mrope}}
    config: {text: {full_attention_interval: 4}}
    fused_experts: true
  qwen3_5_moe_text:
    make: {text: {rope_parameters: *mrope}}
    config: {text: {full_attention_interval: 4}}
  qwen3_moe:
    make: {text: {head_dim: 64}}
    config: {text: {num_experts: 12}}
  qwen3_next:
    config: {text: {full_attention_interval: 4}}
  qwen3_vl_moe:
    make:
      text:
        head_dim: 64
        moe_intermediate_size: 96  # Gate and up aren't square together, so their orientation shows.
        rope_parameters: {rope_type: default, rope_theta: 10000.0, mrope_interleaved: true, mrope_section: [12, 10, 10]}
    config: {text: {num_experts: 12, norm_topk_prob: true}, vision: {model_type: qwen3_vl_moe}}
    transpose: 'experts\.(gate_up|down)_proj$'
  qwen4_exp:
    make: {text: {<<: *qwen4, output_gate_type: sigmoid}}
  qwen4_moe:
    make: {text: *qwen4}
  qwen4_moe_text:
    make: {text: *qwen4}
  solar_open:
    config: {text: {intermediate_size: 192, first_k_dense_replace: 0, partial_rotary_factor: 1.0}}
  step3p7:
    make:
      text: {sliding_window: 128}
      vision: {image_size: 56, max_position_embeddings: 16, mlp_ratio: 1.0}
    config:
      text:
        use_head_wise_attn_gate: true
        num_attention_groups: 2
        moe_layers_enum: 1,2,3
        moe_num_experts: 12
        moe_top_k: 3
      vision: {width: 32, layers: 1, heads: 2}
