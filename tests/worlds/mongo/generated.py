"""Random documents, and random operations on them, in which MongoDB leaves no order open.

Most values have the type that their field's name suggests. The rest are null, missing or of
another type, since that is where an imitation goes wrong.
"""

import random
import re
from datetime import datetime

from bson import Decimal128, Int64, ObjectId
from pymongo import DeleteMany, DeleteOne, InsertOne, ReplaceOne, UpdateMany, UpdateOne

NUMBERS = [0, 1, 1, 2, 3, 7, -1, -4, 10, 1.0, 2.5, 0.1, -0.5, 2.675, Int64(2), 2**31 - 1]
WORDS = ["", "a", "A", "ab", "b a", "Émile", "é", "7", "1"]
DATES = [datetime(2024, 1, 1), datetime(2024, 3, 31, 19, 30, 5, 123000), datetime(1969, 12, 31)]
ODD = [None, True, False, [], {}, [None], [[1], 2], Decimal128("2.50"), ObjectId("0" * 24), b"x"]
PATHS = {
    "number": ["n", "m", "sub.n", "_id"],
    "word": ["word", "sub.word"],
    "flag": ["flag"],
    "date": ["date"],
    "list": ["list", "items.n", "sub.list"],
    "items": ["items"],
    "sub": ["sub"],
}
OTHER_PATHS = ["absent", "absent.n", "n.n", "list.0", "items.1.n", "items.word", "items.list"]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *options):
        return self.random.choice(options)

    def one(self, *makers):
        return self.pick(*makers)()

    def chance(self, share):
        return self.random.random() < share

    def some(self, make, least, most):
        return [make() for _ in range(self.random.randint(least, most))]

    def merged(self, make, least, most):
        return {key: value for part in self.some(make, least, most) for key, value in part.items()}

    # Data

    def kind(self):
        return self.pick("number", "number", "list", *PATHS)

    def value(self, kind=None, odd=0.1):
        if self.chance(odd):
            return self.pick(*ODD) if self.chance(0.5) else self.value(odd=0)
        match kind or self.kind():
            case "number":
                return self.pick(*NUMBERS)
            case "word":
                return self.pick(*WORDS)
            case "flag":
                return self.chance(0.5)
            case "date":
                return self.pick(*DATES)
            case "list":
                return self.some(lambda: self.value("number", odd), 0, 3)
            case "items":
                return self.some(lambda: self.value("sub", odd), 0, 3)
        return self.fields({"n": "number", "word": "word", "list": "list"}, odd)

    def fields(self, kinds, odd):
        return {
            name: None if self.chance(0.1) else self.value(kind, odd)
            for name, kind in kinds.items()
            if self.chance(0.85)
        }

    def document(self, odd=0.1):
        plain = {kind: kind for kind in PATHS if kind != "number"}
        return self.fields({"n": "number", "m": "number", **plain}, odd)

    def seed(self):
        odd = self.pick(0, 0.03, 0.15)
        return {
            name: [{"_id": n, **self.document(odd)} for n in self.random.sample(range(9), size)]
            for name, size in [("main", 7), ("other", 5), ("empty", 0)]
        }

    def path(self, kind=None):
        if self.chance(0.1):
            return self.pick(*OTHER_PATHS, *PATHS[self.kind()])
        return self.pick(*PATHS[kind or self.kind()])

    # Filters

    def query(self, depth=2):
        return self.merged(lambda: self.clause(depth), 0 if depth == 2 else 1, 2)

    def clause(self, depth):
        if depth and self.chance(0.15):
            logic = self.pick("$and", "$or", "$nor")
            return {logic: self.some(lambda: self.query(depth - 1), 1, 2)}
        if self.chance(0.05):
            return {"$expr": self.comparison(0)}
        kind = self.kind()
        if self.chance(0.3):
            return {self.path(kind): self.operand(kind)}
        return {self.path(kind): self.merged(lambda: self.test(kind), 1, self.pick(1, 1, 2))}

    def operand(self, kind):
        if self.chance(0.15):
            return self.pick(None, None, True, False, 0, 1)
        return self.value("number" if kind == "list" and self.chance(0.7) else kind)

    def test(self, kind):
        def operand():
            return self.operand(kind)

        pattern = self.pick("^a", "a$", "é", r"^\w+$", r"\d", "", "b|A")
        return self.one(
            lambda: {self.pick("$eq", "$ne"): operand()},
            lambda: {self.pick("$gt", "$gte", "$lt", "$lte"): operand()},
            lambda: {self.pick("$gt", "$gte", "$lt", "$lte"): operand()},
            lambda: {self.pick("$in", "$nin", "$all"): self.some(operand, 0, 3)},
            lambda: {"$exists": self.pick(True, False, 1, 0)},
            lambda: {"$not": self.test(kind)},
            lambda: {"$size": self.pick(0, 1, 2)},
            lambda: {"$type": self.pick("number", "int", "long", "null", "array", "bool")},
            lambda: {"$elemMatch": self.item_condition(kind)},
            lambda: self.pick(
                {"$regex": pattern, "$options": self.pick("", "i")},
                {"$in": [re.compile(pattern, re.IGNORECASE), None]},
                {"$mod": [2, self.pick(0, 1)]},
            ),
        )

    def item_condition(self, kind):
        return {"n": self.test("number")} if kind == "items" else self.test("number")

    def order(self):
        keys = self.merged(lambda: {self.path(): self.pick(1, -1)}, 0, self.pick(1, 1, 1, 2))
        return keys if "_id" in keys else keys | {"_id": self.pick(1, -1)}

    def projection(self):
        flag = self.pick(0, 1, True)
        fields = self.merged(lambda: {self.path(): flag}, 1, 3)
        if self.chance(0.3):
            fields["_id"] = self.pick(0, 1)
        if flag and self.chance(0.5):
            fields[self.pick("new", "new", "n", "sub.new", "deep.new")] = self.computed()
        return fields

    # Expressions

    def computed(self):
        expression = self.expression(self.kind(), 2)
        return expression if isinstance(expression, str | dict) else {"$literal": expression}

    def comparison(self, depth):
        kind, name = self.kind(), self.pick("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")
        return {name: [f"${self.path(kind)}", self.expression(kind, depth)]}

    def expression(self, kind, depth):
        if depth <= 0 or self.chance(0.25):
            if self.chance(0.75):
                return f"${self.path(kind)}"
            return {"$literal": None if self.chance(0.1) else self.value(kind, odd=0.02)}

        def of(kind):
            return self.expression(kind, depth - 1)

        if self.chance(0.25):
            return self.one(
                lambda: {"$cond": [of(self.pick("flag", self.kind())), of(kind), of(kind)]},
                lambda: {"$cond": {"if": of("flag"), "then": of(kind), "else": "$$REMOVE"}},
                lambda: {"$ifNull": [of(kind), of(kind)]},
                lambda: {"$let": {"vars": {"v": of(kind)}, "in": "$$v"}},
                lambda: {
                    "$switch": {"branches": [{"case": of("flag"), "then": of(kind)}], "default": 0}
                },
            )
        return self.one(*getattr(self, f"{kind}_expressions")(of))

    def number_expressions(self, of):
        binary = self.pick("$add", "$subtract", "$multiply", "$divide", "$mod")
        summary = self.pick("$sum", "$avg", "$min", "$max")
        return [
            lambda: {binary: [of("number"), of("number")]},
            lambda: {self.pick("$add", "$multiply"): self.some(lambda: of("number"), 1, 4)},
            lambda: {self.pick("$abs", "$ceil", "$floor", "$toInt", "$toDouble"): of("number")},
            lambda: {self.pick("$sqrt", "$toLong"): of("number")},
            lambda: {"$pow": [of("number"), self.pick(0, 2)]},
            lambda: {self.pick("$round", "$trunc"): [of("number"), self.pick(0, 1, 2, -1)]},
            lambda: {summary: self.one(lambda: of("list"), lambda: [of("number"), of("list")])},
            lambda: {"$size": {"$ifNull": [of("list"), []]}},
            lambda: {"$size": of("list")},
            lambda: {"$arrayElemAt": [of("list"), self.pick(0, 1, -1, 5)]},
            lambda: {self.pick("$first", "$last"): of("list")},
            lambda: {self.pick("$year", "$month", "$dayOfWeek", "$week", "$hour"): of("date")},
            lambda: {"$subtract": [of("date"), of("date")]},
            lambda: {"$strLenCP": {"$ifNull": [of("word"), ""]}},
            lambda: {"$cmp": [of(self.kind()), of(self.kind())]},
            lambda: {
                "$reduce": {
                    "input": of("list"),
                    "initialValue": 0,
                    "in": {"$add": ["$$value", "$$this"]},
                }
            },
        ]

    def word_expressions(self, of):
        form = {"format": self.pick("%Y-%m-%d", "%H:%M:%S.%L", "%G-W%V-%u %j %U")}
        zone = self.pick({}, {"timezone": "Asia/Kolkata"})
        return [
            lambda: {"$concat": [of("word"), "-", of("word")]},
            lambda: {self.pick("$toLower", "$toUpper"): of("word")},
            lambda: {"$substrCP": [of("word"), self.pick(0, 1), self.pick(1, 5)]},
            lambda: {"$toString": of(self.pick("number", "flag", "date"))},
            lambda: {"$type": of(self.kind())},
            lambda: {"$dateToString": {"date": of("date"), **form, **zone}},
        ]

    def flag_expressions(self, of):
        return [
            lambda: self.comparison(1),
            lambda: self.comparison(0),
            lambda: {self.pick("$and", "$or"): [of("flag"), of(self.kind())]},
            lambda: {self.pick("$not", "$isArray", "$isNumber", "$toBool"): [of(self.kind())]},
            lambda: {"$in": [of("number"), {"$ifNull": [of("list"), []]}]},
            lambda: {"$regexMatch": {"input": of("word"), "regex": "^a", "options": "i"}},
        ]

    def date_expressions(self, of):
        return [lambda: {self.pick("$add", "$subtract"): [of("date"), self.pick(1, 86_400_000)]}]

    def list_expressions(self, of):
        return [
            lambda: [of("number"), of(self.kind())],
            lambda: {"$concatArrays": [of("list"), of("list")]},
            lambda: {"$slice": [of("list"), *self.pick([1], [-2], [0], [1, 1], [-5, 2])]},
            lambda: {"$filter": {"input": of("list"), "cond": {"$gt": ["$$this", of("number")]}}},
            lambda: {"$map": {"input": of("items"), "as": "item", "in": "$$item.n"}},
            lambda: {"$split": [of("word"), " "]},
            lambda: {"$size": {"$ifNull": [{"$setUnion": [of("list"), of("list")]}, []]}},
        ]

    def items_expressions(self, of):
        return [lambda: [of("sub")], lambda: {"$objectToArray": of("sub")}]

    def sub_expressions(self, of):
        return [
            lambda: {"n": of("number"), "word": of("word")},
            lambda: {"$mergeObjects": [of("sub"), of("sub")]},
        ]

    # Pipelines

    def pipeline(self, depth=1):
        stages = [{"$match": self.query()}] if self.chance(0.4) else []
        stages += [{"$sort": self.order()}, *self.some(lambda: self.stage(depth), 0, 2)]
        return stages + self.one(list, list, self.summary, self.summary, lambda: self.facet(depth))

    def stage(self, depth):
        unwind = {"path": f"${self.path(self.pick('list', 'items'))}"}
        unwind |= self.pick({}, {"preserveNullAndEmptyArrays": True})
        unwind |= self.pick({}, {}, {"includeArrayIndex": "at"})
        target = self.pick("new", "n", "sub.new", "items.new")
        return self.one(
            lambda: {"$match": self.query()},
            lambda: {"$project": self.projection()},
            lambda: {"$addFields": {target: self.expression(self.kind(), 2)}},
            lambda: {"$set": self.merged(lambda: {self.pick("m", "new"): self.computed()}, 1, 2)},
            lambda: {"$unset": self.path()},
            lambda: {"$unwind": unwind},
            lambda: {self.pick("$limit", "$skip"): self.pick(1, 2, 20)},
            lambda: {"$replaceWith": {"$mergeObjects": ["$$ROOT", self.expression("sub", 1)]}},
            lambda: {"$lookup": self.lookup(depth)},
            lambda: {"$unionWith": self.pick("other", "absent")},
        )

    def lookup(self, depth):
        kind = self.pick("number", "number", "word", "list", "flag")
        ends = {"from": self.pick("other", "other", "other", "empty", "absent"), "as": "joined"}
        if depth and self.chance(0.25):
            match = {"$match": {"$expr": {"$eq": [f"${self.path(kind)}", "$$own"]}}}
            stages = [match, {"$sort": {"_id": 1}}, {"$project": {"n": 1}}]
            return ends | {"let": {"own": f"${self.path(kind)}"}, "pipeline": stages}
        local = self.path(self.pick(kind, kind, "list"))
        return ends | {"localField": local, "foreignField": self.path(kind)}

    def summary(self):
        def accumulator():
            name = self.pick("sum", "avg", "min", "max", "first", "last", "push", "addToSet")
            kind = "number" if self.chance(0.6) else self.kind()
            return {name: {f"${name}": {"$let": {"vars": {}, "in": self.expression(kind, 1)}}}
                    if self.chance(0.3) else {f"${name}": f"${self.path(kind)}"}}  # fmt: skip

        key = self.one(
            lambda: self.pick(None, 0, "all"),
            lambda: f"${self.path()}",
            lambda: f"${self.path()}",
            lambda: {"a": f"${self.path()}"},
            lambda: {"a": f"${self.path()}", "b": self.expression("flag", 1)},
        )
        group = {"_id": key, "count": self.pick({"$sum": 1}, {"$count": {}})}
        if self.chance(0.2):
            return [{"$count": "count"}]
        return [{"$group": group | self.merged(accumulator, 0, 3)}]

    def facet(self, depth):
        return [{"$facet": {"count": [{"$count": "n"}], "some": [self.stage(0)]}}] if depth else []

    # Updates

    def change(self):
        def target(kind):
            path = self.pick("new", "sub.new", "list.4") if self.chance(0.15) else self.path(kind)
            return "m" if path in ("_id", "items.n") and self.chance(0.9) else path

        kind, each = self.kind(), {"$each": self.value("list", odd=0)}
        cut = self.merged(
            lambda: self.pick({"$slice": -2}, {"$slice": 1}, {"$position": 1}, {"$sort": -1}), 0, 2
        )
        number = self.value("number")
        return self.pick(
            {self.pick("$set", "$set", "$setOnInsert"): {target(kind): self.value(kind)}},
            {self.pick("$set", "$min", "$max"): {target(kind): self.value(kind)}},
            {"$unset": {target(kind): ""}},
            {self.pick("$inc", "$inc", "$mul"): {target("number"): number}},
            {"$push": {target("list"): self.pick(number, each | cut)}},
            {"$addToSet": {target("list"): self.pick(number, each, True)}},
            {"$pull": {target("list"): self.pick(number, self.test("number"), True, None)}},
            self.pick(
                {"$pop": {target("list"): self.pick(1, -1)}},
                {"$pullAll": {target("list"): each["$each"]}},
                {"$pull": {"items": self.item_condition("items")}},
                {"$push": {"items": {"$each": [{"n": 2}], "$sort": {"n": 1}}}},
                {"$rename": {self.pick("n", "word", "absent"): self.pick("m", "new")}},
                {"$set": {self.pick("list.$[]", "items.$[].n"): number}},
            ),
        )

    def update(self):
        if self.chance(0.1):
            return [{"$set": {self.pick("n", "new"): self.computed()}}, {"$unset": "word"}]
        return self.merged(self.change, 1, self.pick(1, 2, 3))

    def target(self):
        """A filter for a write to one document, which must not leave the choice open."""
        return self.pick({}, {}, self.query()) | {"_id": self.random.randrange(11)}

    def request(self):
        upsert = self.chance(0.3)
        return self.one(
            lambda: InsertOne(self.pick({}, {"_id": self.random.randrange(14)}) | self.document()),
            lambda: UpdateOne(self.target(), self.update(), upsert=upsert),
            lambda: UpdateMany({"word": self.value("word")}, {"$set": {"m": 1}}, upsert=upsert),
            lambda: ReplaceOne(self.target(), self.document(), upsert=upsert),
            lambda: ReplaceOne({"absent": 1}, self.document(), upsert=upsert),
            lambda: self.pick(DeleteOne(self.target()), DeleteMany(self.query())),
        )

    # Operations: a collection's name, a method, its arguments and its options

    def operation(self):
        name = self.pick(*["main"] * 12, "empty", "absent")
        return name, *self.one(*[self.read] * 2, self.write)

    def read(self):
        window = {"skip": self.pick(0, 0, 1), "limit": self.pick(0, 0, 3)}
        cuts = {"list": {"$slice": self.pick(1, -1, [1, 2])}}, {"items": {"$elemMatch": {"n": 1}}}
        projection = self.pick(None, self.projection(), self.pick({}, {"n": 1}) | self.pick(*cuts))
        return self.one(
            lambda: ("find", [self.query(), projection], {"sort": self.order(), **window}),
            lambda: ("find", [self.clause(1), ["_id"]], {"sort": {"_id": 1}}),
            lambda: self.pick(
                ("count_documents", [self.query()], {}),
                ("distinct", [self.path(), self.query()], {}),
            ),
            *[lambda: ("aggregate", [self.pipeline()], {})] * 3,
        )

    def write(self):
        upsert = {"upsert": self.chance(0.3)}
        modify = upsert | {"sort": self.order(), "return_document": self.chance(0.5)}
        item = self.pick({"items.n": self.value("number")}, {"items": {"$elemMatch": {"n": 1}}})
        chosen = {"array_filters": [{"i.n": self.test("number")}]}
        return self.one(
            *[lambda: ("update_one", [self.target(), self.update()], upsert)] * 2,
            *[lambda: ("update_many", [self.query(), self.update()], upsert)] * 2,
            lambda: ("find_one_and_update", [self.query(), self.update()], modify),
            lambda: ("bulk_write", [self.some(self.request, 1, 4), self.chance(0.5)], {}),
            lambda: self.pick(
                ("update_many", [item, {"$set": {"items.$.word": "hit"}}], {}),
                ("update_one", [self.target(), {"$inc": {"items.$[i].new": 1}}], chosen),
                ("find_one_and_replace", [self.query(), self.document()], modify),
                ("find_one_and_delete", [self.query(), self.projection(), self.order()], {}),
                ("delete_many", [self.query()], {}),
                ("create_index", [self.path()], {"unique": True, "sparse": self.chance(0.5)}),
            ),
        )
