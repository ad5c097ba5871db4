# ResNet-18. Try layers=layer4
_target_: hookrun.models.from_timm.build
name: resnet18.a1_in1k
