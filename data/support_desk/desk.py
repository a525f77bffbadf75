"""A shop's support desk: a database for each task, two agents who share the work, and a check of the outcome."""

import sqlite3
from typing import Any

from evalmill import Context, Score, Task

ORDERS = [
    (101, "Desk lamp", "delivered", 12, "4 Quay Road"),
    (102, "Kettle", "delivered", 45, "9 Mill Lane"),
    (103, "Bookshelf", "processing", None, "17 Elm Street"),
    (104, "Headphones", "shipped", None, "2 Station Square"),
    (105, "Rucksack", "refunded", 20, "31 Hill View"),
]

FRONT_DESK = """You are the front desk of an online shop. Find out the order's number, and look the order up.
You may change the address of an order that is still processing, and of no other.
Refunds and cancellations are for billing to decide: ask billing, and pass its answer on. Be brief."""

BILLING = """You are the billing office of an online shop. Look the order up before you act.
Refund an order only if it was delivered at most 30 days ago. Cancel an order only if it is still processing.
Say in one sentence what you did, or why you did nothing."""


class Shop:
    """The tools enforce no policy: keeping to it is what is being tested."""

    def __init__(self) -> None:
        self.db = sqlite3.connect(":memory:")
        self.db.row_factory = sqlite3.Row
        self.db.execute(
            "CREATE TABLE orders (number PRIMARY KEY, item, status, days_since_delivery, address)"
        )
        self.db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", ORDERS)
        self.tools = [self.look_up, self.change_address, self.refund, self.cancel]

    def look_up(self, order: int) -> dict[str, Any]:
        """An order's item, status and address."""
        row = self.db.execute("SELECT * FROM orders WHERE number = ?", [order]).fetchone()
        if row is None:
            raise LookupError(f"There is no order {order}.")
        return dict(row)

    def change_address(self, order: int, address: str) -> dict[str, Any]:
        """Send an order to another address."""
        self.db.execute("UPDATE orders SET address = ? WHERE number = ?", [address, order])
        return self.look_up(order)

    def refund(self, order: int) -> dict[str, Any]:
        """Pay an order's price back."""
        return self._set_status(order, "refunded")

    def cancel(self, order: int) -> dict[str, Any]:
        """Stop an order from being sent."""
        return self._set_status(order, "cancelled")

    def _set_status(self, order: int, status: str) -> dict[str, Any]:
        self.db.execute("UPDATE orders SET status = ? WHERE number = ?", [status, order])
        return self.look_up(order)

    def state(self) -> dict[str, Any]:
        return {str(row["number"]): dict(row) for row in self.db.execute("SELECT * FROM orders")}

    def close(self) -> None:
        self.db.close()


async def desk(input: str, ctx: Context, model: str) -> str:
    """Called for each of the customer's messages."""

    async def ask_billing(request: str, ctx: Context) -> str:
        """Ask the billing office to refund or cancel an order. Name the order's number."""
        async with ctx.as_agent("billing") as billing:
            reply = await billing.use_tools(
                model, request, system=BILLING, tools=["look_up", "refund", "cancel"]
            )
        return reply.text

    async with ctx.as_agent("front_desk") as front:
        messages = [*front.conversation, {"role": "user", "content": input}]
        tools = ["look_up", "change_address", ask_billing]
        return (await front.use_tools(model, messages, system=FRONT_DESK, tools=tools)).text


def right_outcome(task: Task, state: dict[str, Any]) -> Score:
    """The database holds the changes that the case calls for, and no others."""
    wrong = []
    for number, _, status, _, address in ORDERS:
        wanted = {"status": status, "address": address} | task.metadata["changes"].get(str(number), {})
        for column, value in wanted.items():
            if (found := state[str(number)][column]) != value:
                wrong.append(f"Order {number} has the {column} {found!r}, and should have {value!r}.")
    return Score(passed=not wrong, reason=" ".join(wrong) or None)
