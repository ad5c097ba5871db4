# A torchvision dataset: dataset=torchvision dataset.name=CIFAR10 dataset.root=data dataset.split=test
# Nothing is downloaded without dataset.kwargs.download=true.
_target_: hookrun.data.from_torchvision.open_torchvision
name: null
root: null
split: null
