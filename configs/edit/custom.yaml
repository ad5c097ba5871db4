# Makes the chosen part fn(tensor, batch), which edit.factory names.
kind: custom
