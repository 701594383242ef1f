model_types: [minimax_m2]
linear_router: true
