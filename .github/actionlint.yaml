self-hosted-runner:
  # GitHub hosts these, but they are newer than actionlint 1.7.12's list of labels.
  labels:
    - ubuntu-26.04
    - ubuntu-26.04-arm
