name: always-on
description: More bits for everything that fires on each token. Routed experts stay at the base width.
group_size: {2: 32, 3: 32}
rules:
  - {role: [attention, shared, dense, other], offset: 2, group_size: 64}
