# ResNet-50. Try layers=layer4
_target_: hookrun.models.from_timm.build
name: resnet50.a1_in1k
