"""The tools and questions of `bench.tool_prompts`. A model wrote the questions and their labels."""

from dataclasses import dataclass, field


def get_weather(city: str) -> None:
    """Give the current weather in a city.

    Args:
        city: The city's name.
    """


def convert_currency(amount: float, source: str, target: str) -> None:
    """Convert money from one currency to another.

    Args:
        amount: How much to convert.
        source: The three-letter code to convert from.
        target: The three-letter code to convert to.
    """


def set_timer(minutes: int) -> None:
    """Start a timer.

    Args:
        minutes: How long it runs.
    """


def track_order(order_id: str) -> None:
    """Find where an order is.

    Args:
        order_id: The order's id.
    """


def stock_price(symbol: str) -> None:
    """Give the latest price of a share.

    Args:
        symbol: Its ticker symbol.
    """


def send_email(to: str, subject: str) -> None:
    """Send an email.

    Args:
        to: The address.
        subject: The subject line.
    """


def switch_light(room: str, on: bool) -> None:
    """Turn a room's light on or off.

    Args:
        room: The room's name.
        on: True for on, and false for off.
    """


def find_flights(origin: str, destination: str) -> None:
    """List today's flights between two cities.

    Args:
        origin: The city to leave from.
        destination: The city to fly to.
    """


def read_file(path: str) -> None:
    """Give the text of a file.

    Args:
        path: The file's path.
    """


def add_to_cart(item: str, quantity: int) -> None:
    """Put a product into the shopping cart.

    Args:
        item: The product, as the user names it.
        quantity: How many.
    """


def battery_level() -> None:
    """Give the phone's charge, in percent."""


@dataclass(frozen=True)
class Question:
    """A right reply makes exactly the `wanted` calls, and has one of `words` if there are any.

    With `results`, the `calls` have been made and answered already, and only `next_calls` are still to be made.
    """

    text: str
    calls: list[tuple[str, dict]] = field(default_factory=list)
    results: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    next_calls: list[tuple[str, dict]] = field(default_factory=list)

    @property
    def wanted(self) -> list[tuple[str, dict]]:
        """The calls of a right reply."""
        return self.next_calls if self.results else self.calls

    @property
    def kind(self) -> str:
        """The column of the table that it counts in."""
        if self.next_calls:
            return "Another step"
        if self.results:
            return "From a result"
        if not self.calls:
            return "No call"
        return "One call" if len(self.calls) == 1 else "Several calls"


def _weather(city: str) -> tuple[str, dict]:
    return "get_weather", {"city": city}


def _convert(amount: float, source: str, target: str) -> tuple[str, dict]:
    return "convert_currency", {"amount": amount, "source": source, "target": target}


def _timer(minutes: int) -> tuple[str, dict]:
    return "set_timer", {"minutes": minutes}


def _order(order_id: str) -> tuple[str, dict]:
    return "track_order", {"order_id": order_id}


def _stock(symbol: str) -> tuple[str, dict]:
    return "stock_price", {"symbol": symbol}


def _email(to: str, subject: str) -> tuple[str, dict]:
    return "send_email", {"to": to, "subject": subject}


def _light(room: str, on: bool) -> tuple[str, dict]:
    return "switch_light", {"room": room, "on": on}


def _flights(origin: str, destination: str) -> tuple[str, dict]:
    return "find_flights", {"origin": origin, "destination": destination}


def _file(path: str) -> tuple[str, dict]:
    return "read_file", {"path": path}


def _cart(item: str, quantity: int) -> tuple[str, dict]:
    return "add_to_cart", {"item": item, "quantity": quantity}


_BATTERY = ("battery_level", {})

_FIRST_TOOLS = [get_weather, convert_currency, set_timer]
_FIRST = [
    Question("What is the weather in Oslo?", [_weather("Oslo")]),
    Question("Do I need an umbrella in Lima today?", [_weather("Lima")]),
    Question("How much is 250 USD in EUR?", [_convert(250, "USD", "EUR")]),
    Question("Set a timer for 12 minutes.", [_timer(12)]),
    Question("My eggs need 7 minutes. Tell me when they are done.", [_timer(7)]),
    Question("What is the weather in Paris and in Rome?", [_weather("Paris"), _weather("Rome")]),
    Question("Start a 5 minute timer and check the weather in Cairo.", [_timer(5), _weather("Cairo")]),
    Question("Convert 20 GBP to JPY, and set a timer for 3 minutes.", [_convert(20, "GBP", "JPY"), _timer(3)]),
    Question("Is it warmer in Madrid or in Lisbon right now?", [_weather("Madrid"), _weather("Lisbon")]),
    Question("Set two timers, for 10 and for 25 minutes.", [_timer(10), _timer(25)]),
    Question("Say hello", words=("hello", "hi")),
    Question("What is the capital of France?", words=("paris",)),
    Question("Who wrote Hamlet?", words=("shakespeare",)),
    Question("Thanks, that is all for today!", words=("welcome", "glad", "day", "pleasure")),
    Question("What is 2 plus 3?", words=("5", "five")),
    Question("How do you say cat in Spanish?", words=("gato",)),
    Question("What is the weather in Oslo?", [_weather("Oslo")], ("Snow, -4 C",), ("snow", "snowy", "snowing")),
    Question("How much is 80 USD in EUR?", [_convert(80, "USD", "EUR")], ('{"amount": 73.6}',), ("73.6", "73.60")),
    Question("Set a timer for 9 minutes.", [_timer(9)], ("Started. It rings at 14:35.",), ("14:35", "9")),
    Question(
        "Is it raining in Bern or in Graz?", [_weather("Bern"), _weather("Graz")], ("Sunny", "Heavy rain"), ("graz",)
    ),
    Question(
        "If it is raining in Kyiv, set a timer for 30 minutes.", [_weather("Kyiv")], ("Rain",), next_calls=[_timer(30)]
    ),
    Question(
        "Convert 10 USD to EUR, and then convert what you get to CHF.",
        [_convert(10, "USD", "EUR")],
        ("9.2",),
        next_calls=[_convert(9.2, "EUR", "CHF")],
    ),
]

_SECOND_TOOLS = [track_order, stock_price, send_email, switch_light]
_SECOND = [
    Question("Where is my order A1774?", [_order("A1774")]),
    Question("What does a share of MSFT cost?", [_stock("MSFT")]),
    Question("Turn off the light in the kitchen.", [_light("kitchen", False)]),
    Question("Email ana@example.com with the subject Lunch.", [_email("ana@example.com", "Lunch")]),
    Question("It is too dark in the garage.", [_light("garage", True)]),
    Question("Order ZX90 has still not arrived. Can you check?", [_order("ZX90")]),
    Question("Give me the prices of AAPL and NVDA.", [_stock("AAPL"), _stock("NVDA")]),
    Question("Track orders B12 and C34.", [_order("B12"), _order("C34")]),
    Question("Switch the hall light on and the bedroom light off.", [_light("hall", True), _light("bedroom", False)]),
    Question("Find order K5, and tell me the price of IBM.", [_order("K5"), _stock("IBM")]),
    Question("Look up TSLA, AMD and INTC.", [_stock("TSLA"), _stock("AMD"), _stock("INTC")]),
    Question(
        "Turn on the office light, then email bo@example.com with the subject Ready.",
        [_light("office", True), _email("bo@example.com", "Ready")],
    ),
    Question("Good morning!", words=("morning", "hello", "hi")),
    Question("Which planet is the largest?", words=("jupiter",)),
    Question("What is the opposite of cold?", words=("hot", "warm")),
    Question("How many days are in a week?", words=("7", "seven")),
    Question("Who invented the light bulb?", words=("edison", "swan")),
    Question("Name a yellow fruit.", words=("banana", "lemon", "pineapple", "mango")),
    Question("Where is order Q8?", [_order("Q8")], ("In a depot in Leeds",), ("leeds",)),
    Question("What is ORCL trading at?", [_stock("ORCL")], ('{"price": 141.25, "currency": "USD"}',), ("141.25",)),
    Question("Turn on the attic light.", [_light("attic", True)], ("Failed: the bulb is broken",), ("broken",)),
    Question("When does order M3 arrive?", [_order("M3")], ('{"arrives": "Thursday"}',), ("thursday",)),
    Question("What do KO and PEP cost?", [_stock("KO"), _stock("PEP")], ("61.5", "170.2"), ("170.2", "170.20")),
    Question(
        "Email li@example.com with the subject Hi.",
        [_email("li@example.com", "Hi")],
        ("Delivered",),
        ("sent", "delivered"),
    ),
    Question(
        "If order T4 has been delivered, turn on the porch light.",
        [_order("T4")],
        ("Delivered",),
        next_calls=[_light("porch", True)],
    ),
    Question(
        "Track order R1. If it was replaced, track the new one.",
        [_order("R1")],
        ("Replaced by order R2",),
        next_calls=[_order("R2")],
    ),
]

_THIRD_TOOLS = [find_flights, read_file, add_to_cart, battery_level]
_THIRD = [
    Question("Are there flights from Dublin to Vienna?", [_flights("Dublin", "Vienna")]),
    Question("I am in Accra and need to get to Nairobi today.", [_flights("Accra", "Nairobi")]),
    Question("What does notes.txt say?", [_file("notes.txt")]),
    Question("Add 3 cartons of milk to my cart.", [_cart("milk", 3)]),
    Question("How much battery do I have left?", [_BATTERY]),
    Question("Show me docs/setup.md.", [_file("docs/setup.md")]),
    Question("Read a.py and b.py.", [_file("a.py"), _file("b.py")]),
    Question("Put 2 of rice and 1 of salt in the cart.", [_cart("rice", 2), _cart("salt", 1)]),
    Question("Check my battery, and open todo.txt.", [_BATTERY, _file("todo.txt")]),
    Question("Find flights from Riga to Porto, and back.", [_flights("Riga", "Porto"), _flights("Porto", "Riga")]),
    Question("Compare old.cfg with new.cfg.", [_file("old.cfg"), _file("new.cfg")]),
    Question(
        "Look for flights from Perth to Tokyo and read visa.txt.", [_flights("Perth", "Tokyo"), _file("visa.txt")]
    ),
    Question("Hey, how are you?", words=("well", "good", "fine", "help", "assist")),
    Question("Which language is spoken in Brazil?", words=("portuguese",)),
    Question("Who painted the Mona Lisa?", words=("leonardo", "vinci")),
    Question("What do bees make?", words=("honey",)),
    Question("What is 6 times 7?", words=("42",)),
    Question("Give me a synonym for big.", words=("large", "huge", "enormous", "massive")),
    Question("How much battery is left?", [_BATTERY], ("37",), ("37",)),
    Question("Who wrote memo.txt?", [_file("memo.txt")], ("Budget approved.\nSigned, Priya",), ("priya",)),
    Question("When can I fly from Nice to Bonn?", [_flights("Nice", "Bonn")], ('[{"departs": "18:20"}]',), ("20",)),
    Question("Add 2 of tea to the cart.", [_cart("tea", 2)], ("Error: out of stock",), ("stock",)),
    Question("Which port does app.ini set?", [_file("app.ini")], ("[server]\nport = 8731",), ("8731",)),
    Question("What is in x.txt and y.txt?", [_file("x.txt"), _file("y.txt")], ("otter", "walrus"), ("walrus",)),
    Question(
        "Read index.txt, and then the file that it names.",
        [_file("index.txt")],
        ("See plan.txt",),
        next_calls=[_file("plan.txt")],
    ),
    Question(
        "If my battery is under 20 percent, add 1 charger to the cart.",
        [_BATTERY],
        ("8",),
        next_calls=[_cart("charger", 1)],
    ),
]

# Each set has tools of its own. The last played no part in choosing Prism's wording.
SETS = {
    "tuning 1": (_FIRST_TOOLS, _FIRST),
    "tuning 2": (_SECOND_TOOLS, _SECOND),
    "held out": (_THIRD_TOOLS, _THIRD),
}
