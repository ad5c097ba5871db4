# The pictures under a folder, in sorted order. Subfolders name the classes.
_target_: hookrun.data.folder.open_folder
path: null
