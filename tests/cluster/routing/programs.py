"""The same ORM steps on both frameworks. Each takes a small number and gives what it saw."""

import sqlalchemy as sa
from django.db.models import F, Sum

from tests.sites import django_site, flask_site
from tests.sites.flask_site import db


class DjangoSteps:
    Item, Shelf = django_site.Item, django_site.Shelf

    def read_items(self, n):
        return list(self.Item.objects.order_by("id").values_list("id", "name", "stock", "shelf_id"))

    def read_total(self, n):
        return self.Item.objects.aggregate(Sum("stock")), self.Shelf.objects.count()

    def read_related(self, n):
        return [(item.name, item.shelf and item.shelf.name) for item in self.Item.objects.order_by("id").iterator(2)]

    def read_prefetched(self, n):
        shelves = self.Shelf.objects.order_by("id").prefetch_related("items")
        return [sorted(item.name for item in shelf.items.all()) for shelf in shelves]

    def get_or_create(self, n):
        shelf, is_new = self.Shelf.objects.get_or_create(name=f"shelf {n}")
        return is_new, shelf.items.get_or_create(name=f"item {n}")[1]

    def create_related(self, n):
        shelf = self.Shelf.objects.order_by("-id").first()
        return shelf and shelf.items.create(name=f"related {n}").id

    def update(self, n):
        return self.Item.objects.filter(stock__lte=n).update(stock=F("stock") + 1)

    def only_then_save(self, n):
        if item := self.Item.objects.only("stock").order_by("-id").first():
            item.stock += n + 1
            item.save()
            return item.name

    def delete(self, n):
        shelf = self.Shelf.objects.filter(name=f"shelf {n}").first()
        return shelf and shelf.delete()


class FlaskSteps:
    Item, Shelf = flask_site.Item, flask_site.Shelf

    def _commit(self):
        flask_site.store._commit()

    def read_items(self, n):
        return db.session.execute(self.Item.__table__.select().order_by("id")).all()

    def read_total(self, n):
        return db.session.scalar(sa.select(sa.func.sum(self.Item.stock))), self.Shelf.query.count()

    def read_related(self, n):
        return [(item.name, item.shelf and item.shelf.name) for item in self.Item.query.order_by("id").yield_per(2)]

    def read_prefetched(self, n):
        shelves = self.Shelf.query.order_by("id").options(sa.orm.selectinload(self.Shelf.items)).populate_existing()
        return [[item.name for item in shelf.items] for shelf in shelves]

    def get_or_create(self, n):
        if is_new := self.Shelf.query.filter_by(name=f"shelf {n}").first() is None:
            db.session.add(self.Shelf(name=f"shelf {n}", items=[self.Item(name=f"item {n}")]))
            self._commit()
        return is_new

    def create_related(self, n):
        if shelf := self.Shelf.query.order_by(self.Shelf.id.desc()).first():
            shelf.items.append(item := self.Item(name=f"related {n}"))
            self._commit()
            return item.name

    def update(self, n):
        count = self.Item.query.filter(self.Item.stock <= n).update({"stock": self.Item.stock + 1})
        self._commit()
        return count

    def only_then_save(self, n):
        if item := self.Item.query.options(sa.orm.load_only(self.Item.stock)).order_by(self.Item.id.desc()).first():
            item.stock += n + 1
            self._commit()
            return item.name

    def delete(self, n):
        if shelf := self.Shelf.query.filter_by(name=f"shelf {n}").first():
            db.session.delete(shelf)
            self._commit()
        return shelf is not None


STEPS = {"django": DjangoSteps(), "flask": FlaskSteps()}
NAMES = [name for name in vars(DjangoSteps) if name.islower() and not name.startswith("_")]
