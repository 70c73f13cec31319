"""Whole runs, from a config file, a preset or the record of an earlier run."""

from pymlxc.api.recipes.loading import load_recipe as load_recipe, resume_run as resume_run
from pymlxc.api.recipes.recipe import Recipe as Recipe
from pymlxc.api.run_record import RunRecord as RunRecord, read_run_record as read_run_record
from pymlxc.common.exports import publish as _publish

_publish(globals())
