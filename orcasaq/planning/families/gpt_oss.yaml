# Gate and up are alternate rows, which the generic rules would halve.
model_types: [gpt_oss]
trace: always
trace_as:
  # The runtimes expect the packed release, and leave a float one's experts without a name that they can load.
  '_proj$': '_proj.weight'
