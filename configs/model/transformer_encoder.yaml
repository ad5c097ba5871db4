# A small nn.TransformerEncoder with a padding mask and random weights. Try layers=encoder.layers.0
# model.kwargs: input_size, d_model, nhead, num_layers, num_classes
_target_: hookrun.models.builtin.build_transformer_encoder
