model_types: [granitemoe]
linear_router: true
rename:
  'moe\.input_linear\.weight$': 'moe.experts.gate_up_proj'
  'moe\.output_linear\.weight$': 'moe.experts.down_proj'
