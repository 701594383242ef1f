format: 1
name: stored
base_bits: 3
group_size: {3: 32}
rules:
  - {role: attention, layers: 0, offset: 2}
  - {pattern: "*.up_proj", keep_float: true}
  - {role: head, include_float: true, bits: 8}
