# Makes the chosen part its mean over the dataset's samples and real positions.
kind: mean
