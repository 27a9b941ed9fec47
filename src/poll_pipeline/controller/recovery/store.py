"""Keeps the policy's state in a ConfigMap, so that it outlives the controller."""

from poll_pipeline.kube.client import Kube
from poll_pipeline.kube.configmaps import ConfigMap, read_config_map, write_config_map
from poll_pipeline.recovery.state import State, dump_state, load_state

_KEY = "state.json"


class Store:
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube = kube
        self.config_map = ConfigMap({"namespace": namespace, "name": name}, {})
        self._stored = dump_state(State())

    def load(self) -> State:
        """Raises ApiError or UnreadableStateError. Only a ConfigMap that does not exist is a fresh start."""
        known = self.config_map.metadata
        self.config_map = read_config_map(self._kube, known["namespace"], known["name"])
        state = load_state(self.config_map.data.get(_KEY, "")) if self.config_map.exists else State()
        self._stored = dump_state(state)
        return state

    def save(self, state: State) -> None:
        """Fails if another controller has written since `load`. That is what keeps a deposed one from acting."""
        text = dump_state(state)
        if text != self._stored:
            self.config_map = write_config_map(self._kube, self.config_map, {_KEY: text})
            self._stored = text
