"""peft adapters, against peft's own loading."""

import json

import pytest
import torch
from intake import build

from hookrun.errors import BadInput

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.tensor([[1, 6, 7, 2]])


def trained(base, folder, settings, kind="AutoModelForCausalLM", **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(getattr(transformers, kind).from_pretrained(base, **options), settings).eval()
    model.save_pretrained(folder)
    return model


def lora(task="CAUSAL_LM"):
    return peft.LoraConfig(task_type=task, r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)


def test_an_adapter_changes_the_model_and_keeps_its_layers_names(text_models, tmp_path, record):
    base, model = text_models["chat"], trained(text_models["chat"], tmp_path / "lora", lora())
    true = model(input_ids=IDS, output_hidden_states=True).hidden_states[1].detach()
    assert not torch.allclose(
        true, build("hf", base).module(IDS, output_hidden_states=True).hidden_states[1], atol=1e-3
    )
    for keys in ({"model.name": base, "model.adapter": tmp_path / "lora"}, {"model.name": tmp_path / "lora"}):
        results = record("hf", [{"input_ids": IDS[0]}], layers="model.layers.0", hook="forward", **keys)
        torch.testing.assert_close(torch.as_tensor(results["model.layers.0"].activation[:]), true)


def test_an_adapter_brings_the_head_of_its_task(text_models, tmp_path):
    model = trained(text_models["chat"], tmp_path, lora("SEQ_CLS"), "AutoModelForSequenceClassification", num_labels=3)
    built = build("hf", tmp_path)
    assert built.class_count == 3
    torch.testing.assert_close(built.module(IDS).logits, model(input_ids=IDS).logits)


def test_an_adapter_that_does_not_fit_is_refused(text_models, tmp_path):
    base = text_models["chat"]
    trained(base, tmp_path / "lora", lora())
    with pytest.raises(BadInput, match="4 tensors have no place in it"):
        build("hf", base, adapter=str(tmp_path / "lora"), kwargs={"num_hidden_layers": 1})
    with pytest.raises(BadInput, match="is not a peft adapter"):
        build("hf", base, adapter=base)
    trained(base, tmp_path / "prompt", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(BadInput, match="changes the model's inputs"):
        build("hf", tmp_path / "prompt")
    settings = tmp_path / "lora" / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": "/moved/away"}))
    with pytest.raises(BadInput, match=r"Use model\.name=BASE model\.adapter="):
        build("hf", tmp_path / "lora")
