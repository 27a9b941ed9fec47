from tests.controller.test_incidents import api, start

__all__ = ["api", "start"]
