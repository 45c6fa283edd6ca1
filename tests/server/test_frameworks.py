"""Real models behind the server, under LangChain and lm-evaluation-harness."""

import json

import numpy as np
import pytest

from tests.support.servers import serving

FACTS = {"The capital of France is": "Paris", "Two plus two equals": "four", "Bees make": "honey", "Snow is": "cold"}


def test_langchain_runs_a_loop_of_tool_calls(hub_model):
    agents, langchain_openai = pytest.importorskip("langchain.agents"), pytest.importorskip("langchain_openai")
    cities = []

    def get_temperature(city: str) -> int:
        """Get the current temperature of a city, in degrees Celsius."""
        cities.append(city)
        return 23

    with serving(hub_model("ibm-granite/granite-3.1-1b-a400m-instruct"), "--quantize", "q8_0", "-t", 0) as server:
        assert server.call("/props").json["model_alias"] == "ibm-granite/granite-3.1-1b-a400m-instruct"
        for options in ({"streaming": True}, {"use_responses_api": True}):
            client = langchain_openai.ChatOpenAI(
                model="any", base_url=f"{server.url}/v1", api_key="none", temperature=0, max_tokens=80, **options
            )
            question = {"role": "user", "content": "What is the temperature in Boston right now?"}
            messages = agents.create_agent(client, [get_temperature]).invoke({"messages": [question]})["messages"]
            assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]
            assert "23" in messages[-1].text
    assert cities == ["Boston"] * 2


def test_lm_eval_scores_as_through_transformers(hub_model, tmp_path):
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    rows = [{"text": text, "choices": list(FACTS.values()), "label": index} for index, text in enumerate(FACTS)]
    common = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)}, "test_split": "test"}
    common |= {"doc_to_text": "text"}
    choosing = {
        "task": "choose",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    writing = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{choices[label]}}"}
    writing["generation_kwargs"] = {"until": [".", ","], "max_gen_toks": 6, "do_sample": False}
    folder = str(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))

    def evaluate(kind, **arguments):
        manager = pytest.importorskip("lm_eval.tasks").TaskManager(include_defaults=False)
        tasks = [common | choosing, common | writing]
        outcome = lm_eval.simple_evaluate(kind, arguments, tasks, task_manager=manager, bootstrap_iters=0, device="cpu")
        answers = {
            name: [sample["filtered_resps"] for sample in samples] for name, samples in outcome["samples"].items()
        }
        return json.dumps(outcome["results"], sort_keys=True), np.array(answers["choose"]), answers["write"]

    expected = evaluate("hf", pretrained=folder, dtype="float32")
    with serving(folder, "--kv-type", "f32") as server:
        options = {"base_url": f"{server.url}/v1/completions", "tokenizer_backend": "huggingface", "batch_size": 4}
        results, scores, texts = evaluate("local-completions", model=folder, **options)
    assert (results, texts) == (expected[0], expected[2])
    np.testing.assert_allclose(scores, expected[1], atol=1e-3)
