# Release lines, each in every official form. A line starts from the facts that architectures.yaml has for its
# `model_type`, which is the line's own name unless it gives another. recipes.py explains the keys.
#
# No real weights were read. Names and dtypes follow the loaders in mlx-lm, mlx-vlm and transformers. Those seldom say
# which matrices besides the experts are encoded, so that is a likely choice. Other guesses are marked "assumed".

anchors:
  - &experts 'experts\.\d+\.\w+\.weight$'
  - &linears '^(?!.*(vis|audio|projector|indexer\.w)).*\.(\w+_proj|kv_a_proj_with_mqa|in_proj_(qkv|z)|w[123])\.weight$'
  - &block_fp8 {encode: [{tensors: *linears, encoding: fp8}]}
  - &small
    vocab_size: 320
    hidden_size: 128
    intermediate_size: 192
    moe_intermediate_size: 64
    num_hidden_layers: 4
    num_attention_heads: 2
    max_position_embeddings: 512
    bos_token_id: 0
    eos_token_id: 0
  - &deepseek_linears '^layers.*(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d|engram\.wkv)\.weight$'
  - &step_experts 'moe\.\w+_proj\.weight$'
  - &inkling_experts '\.experts\.w(13|2)_weight$'
  - &inkling_stacks
    - model.llm.layers.0.mlp.experts.w13_weight
    - model.llm.layers.0.mlp.experts.w2_weight
    - model.llm.layers.1.mlp.experts.w13_weight
    - model.llm.layers.1.mlp.experts.w2_weight
    - model.llm.layers.2.mlp.experts.w13_weight
    - model.llm.layers.2.mlp.experts.w2_weight
    - model.llm.layers.3.mlp.experts.w13_weight
    - model.llm.layers.3.mlp.experts.w2_weight

lines:
  glm_moe_dsa:
    title: GLM-5 to 5.3
    config: {text: {num_nextn_predict_layers: 1}}
    draft: {'layers\.3\.': layers.4.}
    forms:
      BF16: {}
      FP8:
        encode:
          - {tensors: *linears, encoding: fp8}
          - {tensors: 'indexer\.(wq_b|wk)\.weight$', encoding: fp8}

  glm5_next:
    title: GLM-5.3-Flash
    forms:
      FP8:
        encode:
          - tensors: 'language_model.*(mlp\..*_proj|3\.self_attn\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj))\.weight$'
            encoding: fp8

  qwen3_5_moe:
    title: Qwen3.5, 3.6
    draft: {'^model\.language_model\.layers\.3\.': mtp.layers.0.}
    forms:
      BF16: {}
      FP8:
        <<: *block_fp8
        fused_experts: false
        sanitize: [fuse_experts]

  qwen3_5_moe_text:
    title: Qwen3.8-2.4T
    forms:
      BF16: {fused_experts: true}  # Assumed: as Qwen3.5.
      FP8: *block_fp8

  qwen4_exp:
    title: Qwen3.8-Flash-Next
    make: {text: {ple_layer_ids: [1], heads_per_ngram: 2, ngram_vocab_size_base: 100, split_ngram_parts: 2}}
    tables: 'ngram_embedding\.shards\.\d+\.weight'
    forms:
      BF16: {}
      FP8:
        encode:
          - {tensors: *experts, encoding: fp8}
          - {tensors: 'ngram_embedding\.shard_', encoding: fp8-shared-scale}

  minimax_m2:
    title: MiniMax-M2.5, 2.7
    forms:
      FP8: *block_fp8

  minimax_m3_vl:
    title: MiniMax-M3
    # As wide as a routed expert, so mlx-vlm stacks the shared one with them.
    make: {text: {intermediate_size: 64}}
    forms:
      BF16: {}
      MXFP8: {encode: [{tensors: '^language_model.*\.(\w+_proj|w[123])\.weight$', encoding: mxfp8-minimax}]}

  step3p5:
    title: Step-3.5
    oracle: runtime
    runtime: mlx-lm
    make: null
    borrow: .
    config:
      text:
        <<: *small
        num_attention_groups: 2
        head_dim: 64
        moe_num_experts: 12
        moe_top_k: 3
        share_expert_dim: 64
        moe_layers_enum: 1,2,3
    rename:
      'mlp\.switch_mlp\.': moe.
      'mlp\.gate\.gate\.': moe.gate.
      'mlp\.gate\.router': moe.router
      'mlp\.share_': share_
    forms:
      BF16: {}
      FP8: {encode: [{tensors: *step_experts, encoding: fp8}]}

  step3p7:
    title: Step-3.7
    forms:
      BF16: {}
      FP8: {encode: [{tensors: *step_experts, encoding: fp8}]}
      NVFP4: {encode: [{tensors: *step_experts, encoding: nvfp4-modelopt}]}

  mistral3:
    title: Mistral Small 4
    forms:
      FP8:
        encode:
          - {tensors: *linears, encoding: fp8-mistral-small}
          - {tensors: 'experts\.(gate_up|down)_proj$', encoding: fp8-mistral-small-fused}
      NVFP4:  # Assumed: llm-compressor's, which has a module for each expert.
        encode:
          - {tensors: 'shared_experts\.\w+\.weight$', encoding: nvfp4-compressed-tensors}
          - {tensors: 'experts\.(gate_up|down)_proj$', encoding: nvfp4-unfused}

  mistral_large4:
    title: Mistral Large 4
    forms:
      FP8:  # Assumed: a config.json. The release may have Mistral's params.json alone.
        encode: [{tensors: '^layers.*\.(w[123]|wq|wo|wkv_[ab]\w*)\.weight$', encoding: fp8-mistral-large}]
      NVFP4: {encode: [{tensors: *experts, encoding: nvfp4-modelopt}]}

  laguna:
    title: Laguna
    forms:
      BF16: {}
      FP8: {encode: [{tensors: *experts, encoding: fp8-compressed-tensors}]}  # Assumed: blocks of 128.
      NVFP4: {encode: [{tensors: *experts, encoding: nvfp4-compressed-tensors}]}
      INT4: {encode: [{tensors: *experts, encoding: int4}]}

  bailing_hybrid:
    title: Ling-3.0
    forms:
      BF16: {}
      FP8: {encode: [{tensors: '(mlp\..*_proj|attention\.([qkvo]_proj|dense))\.weight$', encoding: fp8}]}

  deepseek_v4:
    title: DeepSeek-V4
    # mlx-vlm reads only whole blocks of 128.
    make: {text: {hidden_size: 256, head_dim: 128, q_lora_rank: 128, o_lora_rank: 128, moe_intermediate_size: 128}}
    config: {text: {num_nextn_predict_layers: 1}}
    draft: &mtp {'^layers\.3\.': mtp.0.}
    forms:
      MXFP4:
        encode:
          - {tensors: *experts, encoding: mxfp4-deepseek}
          - {tensors: *deepseek_linears, encoding: fp8-e8m0-128}

  deepseek_v41:
    title: DeepSeek-V4.1
    oracle: runtime
    make: null
    borrow: .
    unsanitize: [unstack_experts, flatten_output_groups]
    config:
      top:
        text_config:
          <<: *small
          model_type: deepseek_v41_text
          head_dim: 64
          qk_rope_head_dim: 32
          q_lora_rank: 64
          o_lora_rank: 64
          o_groups: 2
          n_routed_experts: 12
          num_experts_per_tok: 3
          compress_ratios: [0, 2, 2, 1]
          kv_source_layer_ids: [1, 3]
          index_source_layer_ids: [1, 3]
          candidate_source_layer_id: 3
          index_n_heads: 2
          index_head_dim: 64
          engram_layer_ids: [1]
          engram_vocab_size: 100
          engram_max_ngram_size: 3
          engram_n_heads: 2
          engram_head_dim: 64
          engram_num_embeddings: [420]  # The first four primes from 100.
          engram_compressed_vocab_size: 228  # The tokens that stay distinct once case and spaces are folded.
      vision: {num_hidden_layers: 1, hidden_size: 32, intermediate_size: 32, num_attention_heads: 2}
    rename:
      '^language_model\.': ''
      '^embed_tokens': embed
      'shared_experts\.gate_proj': shared_experts.w1
      'shared_experts\.down_proj': shared_experts.w2
      'shared_experts\.up_proj': shared_experts.w3
    draft: *mtp
    tables: 'engram\.embed\.weight'
    logit_limit: 0.1  # mlx-vlm rounds its activations to FP8, so a change in the last bit can grow to several percent.
    forms:
      MXFP4:
        quantization: {weight_block_size: [32, 32]}
        encode:
          - {tensors: *experts, encoding: mxfp4-deepseek}
          - {tensors: 'engram\.embed\.weight', encoding: mxfp8-deepseek}
          - {tensors: *deepseek_linears, encoding: fp8-e8m0-32}

  kimi_k25:
    title: Kimi-K2.5 to 2.7
    config: {vision: {depth: 1, embed_dim: 32, num_heads: 2}}
    rename: {'encoder\.patch_embed': patch_embed}
    forms:
      INT4: {encode: [{tensors: *experts, encoding: int4}], quantization_in_text: true}

  kimi_k3:
    title: Kimi-K3
    oracle: runtime
    make: null
    borrow: .
    unsanitize: [unstack_experts, unfuse_delta_attention, join_latent, put_channels_first]
    config:
      top:
        text_config:
          <<: *small
          model_type: kimi_linear
          num_key_value_heads: 2
          first_k_dense_replace: 1
          attn_res_block_size: 2
          activation_situ_beta: 4.0
          activation_situ_linear_beta: 25.0
          q_lora_rank: 64
          kv_lora_rank: 128
          qk_nope_head_dim: 64
          qk_rope_head_dim: 32
          v_head_dim: 32
          mla_use_output_gate: true
          num_experts: 12
          num_experts_per_token: 3
          num_shared_experts: 1
          routed_expert_hidden_size: 64
          latent_moe_use_norm: true
          linear_attn_config:
            kda_layers: [1, 2, 3]
            full_attn_layers: [4]
            num_heads: 2
            head_dim: 32
            short_conv_kernel_size: 4
            gate_lower_bound: -5.0
            use_full_rank_gate: true
      vision:
        vt_num_hidden_layers: 1
        vt_num_attention_heads: 2
        vt_hidden_size: 32
        vt_intermediate_size: 32
        qkv_hidden_size: 32
        mm_hidden_size: 32
        text_hidden_size: 128
        init_pos_emb_height: 4
        init_pos_emb_width: 4
    rename:
      '(layers\.[123])\.mlp\.': '\1.block_sparse_moe.'
      'moe\.e_score': moe.gate.e_score
    forms:
      MXFP4: {encode: [{tensors: *experts, encoding: mxfp4-compressed-tensors}], quantization_in_text: true}

  mimo_v2:
    title: MiMo-V2.5, 2.6
    model_type: mimo_v2_flash
    borrow: '^(vision_tower|audio_encoder|speech_embeddings)\.'
    config:
      top: {model_type: mimo_v2, attention_projection_layout: fused_qkv}
      vision:
        depth: 1
        hidden_size: 32
        intermediate_size: 32
        out_hidden_size: 128
        num_heads: 2
        num_key_value_heads: 2
        qk_channels: 16
        fullatt_block_indexes: [0]
        vit_window_attn_types: [-1]
      audio:
        out_hidden_size: 128
        audio_channels: 1
        speech_vocab_size: 8
        speech_zeroemb_idx: 0
        input_local_layers: 1
        input_local_dim: 32
        input_local_attn_heads: 2
        input_local_head_dim: 16
        input_local_intermediate_size: 32
    rename: {'^vision_tower\.': visual.}
    forms:
      FP8:
        encode:
          - &mimo_mlps {tensors: '^model.*mlp\..*_proj\.weight$', encoding: fp8}
          - &mimo_qkv {tensors: '^model.*self_attn\.[qkv]_proj\.weight$', encoding: fp8-sharded-qkv}
      MXFP4:
        encode: [{tensors: *experts, encoding: mxfp4-mimo}, *mimo_mlps, *mimo_qkv]

  nemotron_h:
    title: Nemotron 3, 3.5
    make: {text: {moe_latent_size: 64, moe_intermediate_size: 96}}
    draft: {'^backbone\.layers\.1\.': mtp.layers.1.}
    forms:
      BF16: {}
      FP8: {encode: [{tensors: '(up|down|in|out)_proj\.weight$', encoding: fp8-modelopt}]}
      NVFP4:
        quantization: &mixed {quant_algo: MIXED_PRECISION}
        files: {hf_quant_config.json: {quantization: *mixed}}
        encode:
          - {tensors: *experts, encoding: nvfp4-modelopt}
          - {tensors: '(up|down|in|out)_proj\.weight$', encoding: fp8-modelopt}

  gemma4:
    title: Gemma 4 26B
    forms:
      BF16: {}

  hy_v4:
    title: Hy4-preview
    make: {text: {head_dim: unset}}
    # transformers reads these names, but doesn't write them back.
    rename:
      '\.hc_pre\.': .
      '(hc_\w+_layer)\.': '\1.hc_pre.'
      '(mlp|shared_experts)\.linear_gate': '\1.gate_proj'
    sanitize: [split_latent, move_fused_experts]
    forms:
      BF16: {}
      MXFP8:
        encode:
          - {tensors: '(?<!weights)(_proj|_mqa|\.wq_b|\.wk)\.weight$', encoding: mxfp8-modelopt}
          - {tensors: 'experts\.(gate_up|down)_proj$', encoding: mxfp8-modelopt}

  inkling_mm_model:
    title: Inkling
    forms:
      BF16: {}
      NVFP4:
        encode: [{tensors: 'layers\.[123]\.mlp\.experts\.w(13|2)_weight$', encoding: nvfp4-inkling}]
        may_stay_float: 'layers\.0\.'  # The release leaves its first experts in BF16.

  inkling2:
    title: Inkling 2
    forms:
      BF16: {}
      NVFP4:
        encode: [{tensors: *inkling_experts, encoding: nvfp4-inkling2}]
        files:
          hf_quant_config.json: {model: {parameter_groups: [{weight_transform: nvfp4_nearest, tensors: *inkling_stacks}]}}
      MXFP8:
        encode: [{tensors: *inkling_experts, encoding: mxfp8-inkling2}]
        files:
          hf_quant_config.json: {model: {parameter_groups: [{weight_transform: mxfp8_nearest, tensors: *inkling_stacks}]}}

  muse_spark:
    title: Muse Spark Open
    oracle: tensors
    make:
      text: {layer_rope_theta: [500000.0, 500000.0, 500000.0, 0]}
      vision: {layer_types: [full_attention]}
      audio: {num_hidden_layers: 4, hidden_sizes: [32, 32, 32, 32], depths: [1, 1, 1, 1]}
      top: {out_hidden_size: 128}
    forms:
      BF16: {}
      NVFP4:
        encode:
          - {tensors: 'experts\.gate_up_proj$', encoding: nvfp4-muse-fused}
          - {tensors: 'experts\.down_proj$', encoding: nvfp4-muse}

  gpt_oss:
    title: gpt-oss
    make: {text: {intermediate_size: 96}}
    sanitize: [split_alternate_experts]
    forms:
      MXFP4: {encode: [{tensors: 'experts\.(gate_up|down)_proj$', encoding: mxfp4-gpt-oss}]}
      BF16: {}

  llama4:
    title: Llama 4
    forms:
      BF16: {}
