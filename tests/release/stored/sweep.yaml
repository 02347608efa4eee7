command:
- ${program}
- fit
- --config=mnist/prc
- --model.backbone.width=2
- --data.root=digits
- --data.batch_size=16
- --data.rotation=30
- --data.shift=2
- --data.val_fraction=0.2
- --trainer.max_epochs=2
- ${args}
method: grid
metric:
  goal: maximize
  name: val_accuracy
parameters:
  seed_everything:
    values:
    - 0
    - 1
