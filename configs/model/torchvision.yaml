# Any torchvision model: model=torchvision model.name=deeplabv3_resnet50
# A suffix picks other weights than the default: model.name=resnet50.IMAGENET1K_V1
_target_: hookrun.models.from_torchvision.build
name: null
