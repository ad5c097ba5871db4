# Makes the chosen part of edit.layer zero.
kind: zero
