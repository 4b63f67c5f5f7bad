"""A training command from end to end: check, load, run the loop, and save however it ends."""

import contextlib
import logging

from pmetal.checkpoints.folder import claim
from pmetal.config.commands import GrpoSettings, TrainSettings
from pmetal.distributed.world import World
from pmetal.training import ending
from pmetal.training.assembly import assemble
from pmetal.training.job import Summary, prepare
from pmetal.training.stopping import Stopper, StopRequested, awake


def run(settings: GrpoSettings | TrainSettings) -> Summary:
    world, folder = World(), None
    with contextlib.ExitStack() as stack:
        stopper = stack.enter_context(Stopper(settings.timeout, world.size == 1, world.is_lost))
        stack.enter_context(awake())
        if world.rank:
            _leave_notices_to_the_first_rank(stack)
        try:
            folder = None if world.rank else stack.enter_context(claim(settings))
            with stopper.interruptible():
                job, checkpoint = prepare(settings, world, folder, stack)
                if settings.dry_run:
                    return job.preview()
            loop = assemble(job, checkpoint, stopper, stack)
            del checkpoint  # or its tensors would stay in memory beside their successors
        except (StopRequested, Exception) as error:
            failure = world.fail(error)
            if isinstance(failure, StopRequested):
                return ending.stopped_early(settings, folder, stopper)
            raise failure from failure.__cause__

        cause = None
        try:
            loop.journal.summarise(ending.summary_of(job, loop.journal, stopper))
            loop.run(job.total_steps)
        except (StopRequested, Exception) as error:
            cause = error
        return ending.conclude(job, loop.journal, stopper, cause)


def _leave_notices_to_the_first_rank(stack: contextlib.ExitStack) -> None:
    logger = logging.getLogger("pmetal")
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.WARNING)
