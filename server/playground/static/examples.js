export const EXAMPLES = [
  {
    name: "Extract",
    system: "Extract the flight booking as JSON.",
    prompt:
      "Hi, this is Maria Okafor, booking reference KX4821. I am flying from Lisbon to Toronto on 2027-03-14 " +
      "in business class with 2 checked bags. Please give me a window seat.",
    kind: "json",
    constraint: `{
  "type": "object",
  "properties": {
    "passenger_name": {"type": "string"},
    "booking_reference": {"type": "string", "pattern": "^[A-Z0-9]{6}$"},
    "from_city": {"type": "string"},
    "to_city": {"type": "string"},
    "date": {"type": "string", "format": "date"},
    "travel_class": {"enum": ["economy", "business", "first"]},
    "checked_bags": {"type": "integer", "minimum": 0, "maximum": 9},
    "seat": {"enum": ["window", "aisle"]}
  },
  "required": [
    "passenger_name", "booking_reference", "from_city", "to_city",
    "date", "travel_class", "checked_bags", "seat"
  ]
}`,
  },
  {
    name: "Quotes",
    system: "Extract the invoice as JSON.",
    prompt:
      "Harbour Lane Print Works\nInvoice number: INV-20417\nBill to: Northfield Cycling Club\n" +
      "500 race posters, 310.00\nTotal due: 372.00",
    kind: "json",
    constraint: `{
  "type": "object",
  "properties": {
    "seller": {"type": "string", "x-quote": true},
    "invoice_number": {"type": "string", "x-quote": true},
    "bill_to": {"type": "string", "x-quote": true},
    "total_due": {"type": "number"}
  },
  "required": ["seller", "invoice_number", "bill_to", "total_due"]
}`,
  },
  {
    name: "Nested list",
    system: "Extract the order as JSON.",
    prompt: "Sam Rivera ordered pizza (quantity 2), salad (quantity 1) and lemonade (quantity 3).",
    kind: "json",
    constraint: `{
  "type": "object",
  "properties": {
    "customer": {"type": "string"},
    "items": {
      "type": "array",
      "minItems": 1,
      "maxItems": 5,
      "items": {
        "type": "object",
        "properties": {
          "name": {"type": "string"},
          "quantity": {"type": "integer", "minimum": 1}
        },
        "required": ["name", "quantity"]
      }
    }
  },
  "required": ["customer", "items"]
}`,
  },
  {
    name: "Classify",
    prompt:
      'Is this review positive or negative? "The battery died after two days. A terrible waste of money."',
    kind: "choice",
    constraint: "The review is positive.\nThe review is negative.",
  },
  {
    name: "Pattern",
    system: "Say when the parcel arrives.",
    prompt: "Your parcel left Leeds on Monday, and will be with you on Thursday at 14:30.",
    kind: "regex",
    constraint: "The parcel arrives on [A-Z][a-z]+day at [0-2][0-9]:[0-5][0-9]\\.",
  },
  {
    name: "SQL",
    system: "Write one SQL query. The table is employees(name, city, age, salary).",
    prompt: "Find the name of all employees whose salary is greater than 50000.",
    kind: "grammar",
    constraint: `root       ::= "SELECT " columns " FROM employees WHERE " condition ";"
columns    ::= column (", " column)?
column     ::= "name" | "city" | "age" | "salary"
condition  ::= column " " comparison " " number
comparison ::= "=" | "<" | ">"
number     ::= [1-9] [0-9]{0,6}`,
  },
  {
    name: "A refusal",
    prompt: "Describe a product as JSON.",
    kind: "json",
    constraint: `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "price": {"type": "number", "minimum": 100, "maximum": 10},
    "in_stock": {"type": "boolean"}
  },
  "required": ["name", "price", "in_stock"]
}`,
  },
];
