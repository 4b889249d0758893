"""Each upstream fix is still needed: with it switched off, a test of what it gives must fail."""

import ast
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from vllm_backend_plugin import compat
from vllm_backend_plugin.patches import patch_sets, upstream_fixes

TESTS = Path(__file__).parents[2]
PACKAGE = f"{upstream_fixes.__name__}."
PATIENCE, TIME_TO_TIDY_UP = 600, 60

FAMILIES, PATCHES = "model_overrides/families", "vllm_backend_plugin/patches"
HOSTS = "vllm_backend_plugin/engine/test_hosts.py"
REQUESTS = "vllm_backend_plugin/engine/test_requests.py"
LORA = "vllm_backend_plugin/runtime/test_lora.py"
SENTENCES = "vllm_backend_plugin/weights/test_sentence_transformers.py"
OTHER_COMMANDS = f"{HOSTS}::test_other_commands_listen_on_loopback_and_leave_nothing"
EMBEDDINGS = f"{SENTENCES}::test_embeddings_and_their_scores"

# For each patch set, the quickest test of what it gives. The test must be harmless without the fix:
# it listens only in a network namespace of its own, and takes a bounded amount of memory.
SHOWN_BY = {
    "api_key:HEADER_PATCHES": f"{PATCHES}/test_api_key.py::test_either_header_takes_it[x-api-key]",
    "api_key:ROUTE_PATCHES": f"{PATCHES}/test_api_key.py::test_only_probes_need_no_key",
    "chat_templates:TEMPLATE_PATCHES": (
        f"{PATCHES}/test_template_bounds.py::test_a_costly_template_is_stopped["
        "{% macro f(s, n) %}{{ f(s + 'b', n - 1) if n }}{% endmacro %}{{ f('a' * 9999999, 40) }}]"
    ),
    "end_tokens:END_TOKEN_PATCHES": (
        "vllm_backend_plugin/weights/test_gguf_settings.py"
        "::test_a_normal_end_token_a_window_and_a_context_without_limit"
    ),
    "gemma_images:NEWLINE_PATCHES": f"{FAMILIES}/test_images.py::test_float32[Gemma3 with images]",
    "gemma_images:PAD_PATCHES": f"{FAMILIES}/test_images.py::test_a_small_gemma4_sees_and_hears",
    "model_config:CONFIG_PATCHES": (
        "model_overrides/test_positions.py::test_overrides_switch_windows_on_and_off"
    ),
    "models:ADAPTER_PATCHES": f"{LORA}::test_mllamas_text_layers",
    "models:COHERE_PATCHES": (
        "model_overrides/test_unpatched.py::test_coheres_window_is_as_wide_as_in_transformers"
    ),
    "models:GEMMA3N_PATCHES": (
        "vllm_backend_plugin/conversion/test_conversion.py::test_gemma3n_is_as_in_transformers"
    ),
    "models:MODERN_BERT_PATCHES": (
        f"{FAMILIES}/test_encoders.py::test_classifying_in_float32_and_in_int8[ModernBERT]"
    ),
    "models:QWEN3_MOE_PATCHES": (
        f"{FAMILIES}/test_configs.py::test_qwen3s_dense_layers_between_experts_can_stay_in_float"
    ),
    "network:INTERFACE_PATCHES": f"{OTHER_COMMANDS}[a refused start]",
    "network:STORE_PATCHES": f"{OTHER_COMMANDS}[scripts as replicas]",
    "pooling.config:SIDE_FILE_PATCHES": f"{EMBEDDINGS}[every layer]",
    "pooling.input_names:NAMING_PATCHES": (
        f"{PATCHES}/test_long_texts.py::TestAnEmbedder::test_refused"
    ),
    "pooling.prompts:PROMPT_PATCHES": f"{EMBEDDINGS}[every mode, without the prompt]",
    "pooling.scores:PAIR_PATCHES": f"{SENTENCES}::test_a_truncated_pair_and_an_empty_text[None]",
    "pooling.scores:SIMILARITY_PATCHES": f"{EMBEDDINGS}[every layer]",
    "pooling.tokenizers:LOWER_CASE_PATCHES": (
        f"{EMBEDDINGS}[every switch, in lower case, cut from the left]"
    ),
    "processes:DEATH_PATCHES": (
        "vllm_backend_plugin/startup/test_first_run.py"
        "::test_a_script_learns_that_its_engine_was_killed[generate('A prompt.')]"
    ),
    "processes:PROCESS_PATCHES": (
        f"{PATCHES}/test_processes.py::test_a_process_with_live_groups_is_not_forked"
    ),
    "queues:NAME_PATCHES": f"{PATCHES}/test_processes.py::test_an_open_queue_has_no_file_to_leave",
    "queues:QUEUE_PATCHES": (
        f"{PATCHES}/test_processes.py::test_a_wait_for_another_host_ends_at_shutdown"
    ),
    "requests.audio:NUMBER_PATCHES": (
        f"{PATCHES}/test_chat_audio.py"
        "::test_floats_on_the_scale_of_integers_are_brought_to_full_scale[auto]"
    ),
    "requests.audio:SAMPLE_PATCHES": (
        f"{PATCHES}/test_chat_audio.py::test_interleaved_integers_become_the_same_sound[pyav]"
    ),
    "requests.dead_ends:DEAD_END_PATCHES": (
        f"{REQUESTS}::test_a_request_with_no_token_left_fails_alone[conflict0--bad_words]"
    ),
    "requests.ignored_options:OPTION_PATCHES": (
        f"{REQUESTS}::test_beam_search_refuses_what_it_cannot_obey[option0]"
    ),
    "requests.images:DEPTH_PATCHES": (
        f"{PATCHES}/test_image_files.py"
        "::test_an_image_is_seen_as_its_8_bit_form[16-bit PNG-from_a_request]"
    ),
    "requests.long_texts:LONG_TEXT_PATCHES": (
        f"{PATCHES}/test_long_texts.py::TestAnEmbedder::test_blanks_do_not_make_a_text_too_long"
    ),
    "requests.lora_loads:LORA_PATCHES": (
        f"{LORA}::test_an_adapter_that_cannot_load_fails_its_request_alone[cut short]"
    ),
    "requests.media_cache:CACHE_PATCHES": (
        f"{FAMILIES}/test_images.py::test_a_model_that_no_family_describes"
    ),
    "requests.media_sizes:SIZE_PATCHES": (
        f"{PATCHES}/test_media_sizes.py::test_the_count_is_exact[Qwen2-VL]"
    ),
    "requests.outputs:OUTPUT_PATCHES": (
        f"{PATCHES}/test_output_faults.py::test_llm_finishes_the_other_prompts[1]"
    ),
    "requests.outputs:PADDING_PATCHES": (
        f"{PATCHES}/test_output_faults.py::test_a_padded_row_has_no_text"
    ),
    "requests.stored_responses:STORE_PATCHES": (
        "vllm_backend_plugin/engine/test_server.py::test_a_response_that_was_not_stored_says_why"
    ),
    "requests.validation:SEED_PATCHES": (
        f"{REQUESTS}::test_each_choice_gets_a_seed_that_the_engine_can_hold[{2**63 - 1}-seeds0]"
    ),
    "requests.validation:VALIDATION_PATCHES": (
        f"{REQUESTS}::test_what_the_engine_cannot_hold_is_refused_by_name[{{'logprobs': 260}}]"
    ),
    "shutdown:GRACE_PATCHES": (
        f"{PATCHES}/test_processes.py::test_a_process_that_is_stopped_at_once_may_tidy_up"
    ),
    "shutdown:STATUS_PATCHES": (
        f"{HOSTS}::test_one_host_listens_on_loopback_until_a_process_is_killed[-EngineCore]"
    ),
    "speech.decoding:RETRY_PATCHES": (
        f"{PATCHES}/test_segments.py::test_a_transcript_that_fills_the_context_is_timed_too"
    ),
    "speech.segments:SEGMENT_PATCHES": f"{PATCHES}/test_segments.py::test_no_word_is_lost",
    "speech.whisper:PROMPT_PATCHES": (
        f"{PATCHES}/test_segments.py::test_a_long_prompt_leaves_room_for_the_transcript"
    ),
    "speech.whisper:WHISPER_PATCHES": f"{FAMILIES}/test_whisper.py::test_int8",
    "temporary_files:FILE_PATCHES": f"{OTHER_COMMANDS}[a refused start]",
}
# The sets whose fault vLLM has mended already, with the last release that has it.
NEEDED_UNTIL = {"requests.outputs:PADDING_PATCHES": "0.35"}


def declared_fixes():
    sets = {id(each) for each in patch_sets()}
    return {
        f"{path.removeprefix(PACKAGE)}:{name}": value
        for path, module in list(sys.modules.items())
        if path.startswith(PACKAGE)
        for name, value in vars(module).items()
        if id(value) in sets
    }


def is_defined(test):
    file, *names = test.partition("[")[0].split("::")
    scope = ast.parse((TESTS / file).read_text())
    for name in names:
        scope = next((each for each in scope.body if getattr(each, "name", None) == name), None)
        if scope is None:
            return False
    return True


def test_every_fix_names_a_test():
    assert [test for test in SHOWN_BY.values() if not is_defined(test)] == []
    assert SHOWN_BY.keys() == declared_fixes().keys()


@pytest.mark.parametrize(("fix", "release"), NEEDED_UNTIL.items())
def test_a_fix_goes_with_the_last_release_that_needs_it(fix, release):
    assert release in compat.VLLM_RELEASES, f"No supported vLLM has this fault. Delete {fix}."


def run_to_the_end(command, **options):
    """Returns the exit status, or None after a hang. No process that it has started is left."""
    process, deadline = psutil.Popen(command, **options), time.monotonic() + PATIENCE
    family = {process}  # A server has a session of its own, and may outlive its parent.
    try:
        while process.poll() is None and time.monotonic() < deadline:
            family.update(process.children(recursive=True))
            time.sleep(0.2)
        return process.poll()
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)  # Its fixtures remove their network namespaces.
            psutil.wait_procs([process], TIME_TO_TIDY_UP)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("fix", SHOWN_BY)
def test_vllm_still_has_the_fault(fix, tmp_path):
    if (last := NEEDED_UNTIL.get(fix)) and compat.installed_release() > last:
        pytest.skip(f"vLLM has this fault only until {last}.")
    if not declared_fixes()[fix].patches:
        pytest.skip("The set has no patch for this release of vLLM.")

    test, log, report = SHOWN_BY[fix], tmp_path / "log", tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", test, "-m", "", "-p", "no:cacheprovider"]
    command += [f"--junit-xml={report}", f"--basetemp={tmp_path / 'tmp'}"]
    paths = filter(None, [str(TESTS / "support/without_fix"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "WITHOUT_FIX": PACKAGE + fix}
    environment.pop("PYTEST_ADDOPTS", None)
    with log.open("w") as output:
        status = run_to_the_end(command, cwd=TESTS, env=environment, stdout=output, stderr=output)
    if status is None:
        return  # A hang is a fault too.

    ending = log.read_text(errors="replace")[-6000:]
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), ending
    (case,) = ElementTree.parse(report).iter("testcase")
    if (skipped := case.find("skipped")) is not None:
        pytest.skip(skipped.get("message"))
    assert status != pytest.ExitCode.OK, (
        f"vLLM seems to have mended this: {test} passes without {fix}. Delete the set. If a "
        "supported release still has the fault, put the set in NEEDED_UNTIL instead."
    )
    assert case.find("failure") is not None, f"A fixture failed, and not the test:\n{ending}"
