model_types: [glm4_moe]
