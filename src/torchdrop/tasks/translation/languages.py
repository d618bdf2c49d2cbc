"""How a pretrained model is told which languages to translate between."""

from __future__ import annotations

from typing import Any

from torchdrop.errors import TorchdropError, suggest


def default_prefix(config: Any, source: str, target: str) -> str:
    """Return the instruction that T5 was trained with for this direction, or an empty text."""
    tasks = getattr(config, "task_specific_params", None) or {}
    return str(tasks.get(f"translation_{source}_to_{target}", {}).get("prefix", ""))


def set_languages(model: Any, tokenizer: Any, source: str, target: str) -> None:
    """Set the language tokens with which mBART, M2M-100 and NLLB mark each text."""
    if not hasattr(tokenizer, "src_lang"):
        return
    codes = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.all_special_tokens)
    tokenizer.src_lang, tokenizer.tgt_lang = _code(source, codes), _code(target, codes)
    empty = tokenizer(text_target="")["input_ids"]
    if empty[0] == tokenizer.eos_token_id:  # mBART: the language token ends the text
        model.generation_config.decoder_start_token_id = empty[-1]
    else:
        model.generation_config.forced_bos_token_id = empty[0]


def _code(language: str, codes: list[str]) -> str:
    matches = [code for code in codes if language in (code, code.split("_")[0])]
    if len(matches) != 1:
        raise TorchdropError(
            f"This model has no language code {language!r}.{suggest(language, codes)} "
            "Name the files' endings, or the columns, by the model's codes."
        )
    return matches[0]
