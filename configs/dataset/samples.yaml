# The photographs that come with hookrun, or a few sentences for a text model.
_target_: hookrun.data.examples.open_examples
