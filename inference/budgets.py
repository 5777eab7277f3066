"""A rollout's turn and token budgets."""

from ..protocol.codec import to_json
from ..protocol.messages import Budgets
from .call import Call
from .completion import Completion

BYTES_PER_TOKEN = 4  # For estimates.


class Ledger:
    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._turns = 0  # Answered or in flight.
        self._input = 0
        self._output = 0

    def reserve(self, call: Call) -> str | None:
        """Take a turn for a call, or return the stop condition that refuses it."""
        budgets = self._budgets
        if call.trained and budgets.max_turns and self._turns >= budgets.max_turns:
            return "max_turns_reached"
        if call.counted:
            if budgets.max_input_tokens and self._input >= budgets.max_input_tokens:
                return "max_input_tokens"
            if budgets.max_output_tokens and self._output >= budgets.max_output_tokens:
                return "max_output_tokens"
            if budgets.max_total_tokens and self._input + self._output >= budgets.max_total_tokens:
                return "max_total_tokens"
        self._turns += call.trained
        return None

    def release(self, call: Call) -> None:
        self._turns -= call.trained

    def charge(self, call: Call, completion: Completion) -> None:
        budgets = self._budgets
        if not call.counted or not (budgets.max_input_tokens or budgets.max_output_tokens or budgets.max_total_tokens):
            return
        if completion.input_tokens or completion.output_tokens:
            self._input += completion.input_tokens
            self._output += completion.output_tokens
        else:  # Without an estimate, an endpoint that reports no usage would have no budget.
            self._input += len(to_json([call.messages, call.tools])) // BYTES_PER_TOKEN
            self._output += len(to_json(completion.message)) // BYTES_PER_TOKEN
