# The pictures, sounds, volumes, videos or arrays under a folder, in sorted order. Subfolders name the classes.
_target_: hookrun.data.folder.open_folder
path: null
