model_types: [dots1]
stack_as: experts
