name: balanced
description: The whole text model. What each token reads gets generous widths, and the bulk carries the saving.
rules:
  - {role: [attention, routed, shared, dense, embedding, head], include_float: true}
  - {when: moe, role: [attention, shared, dense, other], offset: 3}
  - {when: moe, role: [embedding, head], offset: 2}
  - {when: dense, role: [attention, other, embedding, head], offset: 1}
  - {when: dense, projection: down, offset: 1}
  - {role: [router, vision], keep_float: true}
  - {flexible: true}
