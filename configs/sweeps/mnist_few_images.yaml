# The tuned PRC-NPTN, its ConvNet twin and the separable control on few images, at ±90°. Both sizes
# get the same number of steps. It compares models and picks nothing.
program: train.py
method: grid
metric:
  name: test_accuracy
  goal: maximize
command: ["${env}", "${interpreter}", "${program}", fit, "${args}"]
parameters:
  config:
    values:
      - mnist/prc_tuned
      - mnist/convnet_tuned
      - mnist/separable_tuned
  data.train_size:
    values: [500, 5000]
  trainer.max_epochs:
    value: 250
  trainer.max_steps:
    value: 2000
  seed_everything:
    values: [0, 1, 2]
  wandb:
    value: true
