# A small nn.LSTM with random weights. Try layers=lstm
# model.kwargs: input_size, hidden_size, num_layers, bidirectional, num_classes
_target_: hookrun.models.builtin.build_lstm
