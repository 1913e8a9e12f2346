"""What only the release's private parts can list. This never runs on today's code."""

import os
import pkgutil
from unittest import mock

import surface
import torch
from fastapi.routing import APIRoute

import rfork
from rfork import settings


def _routes(build):
    with mock.patch.object(APIRoute, "__init__", autospec=True, side_effect=APIRoute.__init__) as made:
        build()
    routes = [call.args[0] for call in made.call_args_list]
    return sorted({(method, route.path) for route in routes for method in route.methods})


def seed_routes():
    return _routes(lambda: rfork.serve(torch.nn.Linear(1, 1), "routes").close())


def planner_routes():
    create_app = pkgutil.resolve_name("seed_server.planner.app:create_app")
    return _routes(lambda: create_app(mock.Mock(), rfork.Settings().security))


def setting_keys():
    """Each key with its variable, the setting that it fills (if any), and that setting's choices."""
    own = {key: (f"RFORK_{key.upper()}", key) for key in rfork.Settings.model_fields}
    theirs = dict.fromkeys(settings._RFORK_KEYS_WITHOUT_EFFECT) | settings._RFORK_KEYS
    schema = rfork.Settings.model_json_schema()["properties"]
    return [
        (key, variable, setting, schema.get(setting, {}).get("enum", []))
        for key, (variable, setting) in [*own.items(), *((k, (k.upper(), s)) for k, s in theirs.items())]
    ]


def flag_variables(entry_point):
    """The variables that stand for a command's own flags."""
    with mock.patch.object(os.environ, "get", wraps=os.environ.get) as get:
        surface.usage(entry_point)
    return sorted({call.args[0] for call in get.call_args_list if call.args[0].startswith("RFORK_")})
