# A CSV, TSV or JSON Lines table of picture paths or texts, with or without labels.
_target_: hookrun.data.manifest.open_manifest
path: null
root: null  # where relative paths start; unset: the table's own folder
input_column: null  # unset: found by its usual names
label_column: null
