"""Having evalmill take a stand-in for a provider itself."""

from evalmill.models import providers


def at_home(server, monkeypatch):
    """Make the stand-in's address OpenAI's own."""
    home = providers.provider_named("openai")._replace(default_url=f"{server.url}/v1")
    monkeypatch.setitem(providers._PROVIDERS, "openai", home)
