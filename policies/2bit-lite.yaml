name: 2bit-lite
description: The smallest build. Two bits in groups of 128, and three for the shared expert.
base_bits: 2
group_size: 128
rules:
  - {role: shared, offset: 1}
