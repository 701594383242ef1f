name: orcasaq
description: The published OrcaSAQ method. Two more bits for the shared expert, one for other down projections.
group_size: {2: 32, 3: 32}
rules:
  - {projection: down, offset: 1}
  - {role: shared, offset: 2, group_size: 64}
