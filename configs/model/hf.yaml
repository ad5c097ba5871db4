# A transformers model, from the Hub or a folder: model=hf model.name=distilbert/distilgpt2
# model.kwargs overrides values of its config.
_target_: hookrun.models.from_hf.build
name: null
trust_remote_code: false
