"""What a snapshot keeps of a ConfigMap. Each config is written anew, so that no comment stays."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import yaml

from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.config_faults import plugin_configs_in
from gpuconfig.configmaps import Offer, offer_of
from gpuconfig.plugin_config import read_plugin_config
from gpuconfig.settings.config import Config
from gpulabels.keys import PLUGIN_CONFIG
from gpuwarden.evidence.masking import MASK, masked
from gpuwarden.journal.shelves import CONTENT_KEY, EPISODE_MAPS, LABELS
from gpuwarden.objects.selectors import has_labels, parse_selector
from gpuwarden.sources.find_controller import CONFIG_ANNOTATION
from gpuwarden.sources.injection_facts import WEBHOOKS_CONFIG
from gpuwarden.sources.snapshot.fields import entries, only, present
from gpuwarden.sources.snapshot.variables import sealed
from kubeio.documents import DocumentError, load_document, load_documents
from kubeio.objects import Json, dig, mapping
from webhook.inject.preflight import AGENT_URL

_FILE = "config.yaml"
_LAYOUT = only("device-filter devices mig-enabled", **{"mig-devices": entries()})
_PLUGINS_VALUES = ("version", "migStrategy", "name", "replicas", "renameByDefault")
_OF_OUR_CONFIG = {"operator_namespace", "rules", "injection", "trial", "pools"}
_COMMENT = re.compile(r"(?<!\S)#.*")
_is_webhooks = parse_selector(WEBHOOKS_CONFIG)

_POOLS = only("name maxUnavailable", selector=entries(), labels=entries())
_OF_THE_CONTROLLER = only(controller=only(quarantine=only("method")), pools=_POOLS)


def content_of_map(config_map: Json, policy: ClusterPolicy | None) -> Json:
    """Its `data` and `binaryData`."""
    name, labels = dig(config_map, "metadata", "name"), mapping(config_map, "metadata", "labels")
    data = mapping(config_map, "data")
    if name in EPISODE_MAPS and has_labels(LABELS, labels):
        return {"data": only(f"version {CONTENT_KEY}")(data)}
    if _is_webhooks(labels):
        return {"data": present({_FILE: _our_config(data.get(_FILE))})}
    offer = offer_of(config_map)
    is_the_plugins = policy is not None and policy.config_maps.get(PLUGIN_CONFIG) == name
    read = list(offer.texts) if is_the_plugins else plugin_configs_in(offer)
    kept = dict.fromkeys(offer.keys if is_the_plugins or read else (), "")
    kept |= {key: _plugin_config(offer.texts[key]) for key in read}
    if offer.mig or offer.vgpu:
        kept[_FILE] = _layouts(data[_FILE])
    binary = {key: kept.pop(key) for key in mapping(config_map, "binaryData") if key in kept}
    return present({"data": kept or None, "binaryData": binary or None})


def controllers_config(annotations: Any) -> Json | None:
    with suppress(DocumentError):
        if isinstance(text := dig(annotations, CONFIG_ANNOTATION), str):
            config = _OF_THE_CONTROLLER(load_document(text.encode(errors="replace")))
            return {CONFIG_ANNOTATION: json.dumps(config)}
    return None


def _our_config(text: Any) -> str | None:
    try:
        config = Config.model_validate(load_document(str(text).encode(errors="replace")))
    except ValueError:
        return None
    kept = config.model_dump(mode="json", by_alias=True, exclude_unset=True, include=_OF_OUR_CONFIG)
    injection, env = kept.get("injection", {}), config.injection.vgpu_validator_env
    if env:
        injection["vgpuValidatorEnv"] = {name: sealed(name, value) for name, value in env.items()}
    if "agentUrl" in injection:
        injection["agentUrl"] = sealed(AGENT_URL, injection["agentUrl"])
    return json.dumps(kept)


def _first_document(text: str) -> Any:
    return next(iter(load_documents(text.encode(errors="replace"), last_key_wins=True)), None)


# Nodes of one model each have a ConfigMap with the same text.
@lru_cache(maxsize=64)
def _layouts(text: str) -> str:
    document = _first_document(text)
    mig = {str(name): _LAYOUT(each) for name, each in mapping(document, "mig-configs").items()}
    vgpu = dict.fromkeys(map(str, mapping(document, "vgpu-configs")))
    return json.dumps({"mig-configs": mig, "vgpu-configs": vgpu}, separators=(",", ":"), default=str)


def _plugin_config(text: str) -> str:
    """The barest text that reads the same. An error's place in a text that is no YAML needs that text."""
    bare = ""
    with suppress(DocumentError):
        document = _first_document(text)
        bare = yaml.safe_dump(_without_values(document), sort_keys=False) if document else ""
    return bare if _reading(bare) == _reading(text) else masked(_COMMENT.sub("", text))


def _reading(text: str) -> object:
    return read_plugin_config(text), plugin_configs_in(Offer((), None, None, {}, {"": text}))


def _without_values(value: Any, key: object = None) -> Any:
    """Every key is read, since it may be misplaced or mistyped."""
    if isinstance(value, dict):
        return {name: _without_values(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_values(each) for each in value]
    return value if key in _PLUGINS_VALUES or not value else MASK
