"""django-tenants, on its own backend or over ours: no query runs in another tenant's schema."""

import sys
from concurrent.futures import ThreadPoolExecutor

import django_rig
import rig

IS_OVER_OURS = "over" in sys.argv and rig.IS_POOLED
django_rig.configure(
    ["django_tenants", "django.contrib.contenttypes"],
    engine="django_tenants.postgresql_backend",
    ORIGINAL_BACKEND="pool_integrations.django.backend" if IS_OVER_OURS else "django.db.backends.postgresql",
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
    MIDDLEWARE=["django_tenants.middleware.main.TenantMainMiddleware"],
    SHARED_APPS=["django_tenants", "__main__"],
    TENANT_APPS=["django.contrib.contenttypes"],
    TENANT_MODEL="__main__.Tenant",
    TENANT_DOMAIN_MODEL="__main__.Domain",
    TENANT_LIMIT_SET_CALLS="limit-set-calls" in sys.argv,
)

from django.db import connection, models, transaction
from django.http import JsonResponse
from django.urls import path
from django_tenants.models import DomainMixin, TenantMixin
from django_tenants.utils import schema_context
from pool_integrations import use_reader

TENANTS = ["north", "south", "west"]


class Tenant(TenantMixin):
    pass


class Domain(DomainMixin):
    pass


class Owner(models.Model):
    """Every schema, public too, has this table with its own name in it."""

    name = models.TextField()


def owners():
    return list(Owner.objects.values_list("name", flat=True))


def look(request):
    seen = {"streamed first": [owner.name for owner in Owner.objects.iterator()], "orm": owners()}
    with schema_context("public"):
        assert owners() == ["public"]
    with use_reader():
        seen["use_reader"] = owners()
    with transaction.atomic():
        seen["atomic"] = owners()
        seen["update"] = [connection.schema_name] * Owner.objects.filter(name=connection.schema_name).update(id=1)
        transaction.set_rollback(True)
    seen["after a rollback"] = owners()
    seen["raw"] = [owner.name for owner in Owner.objects.raw(f"SELECT * FROM {Owner._meta.db_table}")]
    seen["streamed"] = [owner.name for owner in Owner.objects.iterator()]
    return JsonResponse(seen)


django_rig.create_tables(Tenant, Domain)
for name in TENANTS:
    tenant = Tenant(schema_name=name)
    tenant.save(verbosity=0)
    Domain.objects.create(domain=f"{name}.localhost", tenant=tenant)
for name in [*TENANTS, "public"]:
    with schema_context(name):
        django_rig.create_tables(Owner)
        Owner.objects.create(name=name)
wsgi = django_rig.serve(path("", look))


def strays(name):
    seen = rig.browser(wsgi, f"{name}.localhost").get("/").json()
    return [f"{name} saw {names} in {how}" for how, names in seen.items() if names != [name]]


with rig.recording(), ThreadPoolExecutor(6) as threads:
    rig.note("strays", sorted({stray for found in threads.map(strays, TENANTS * 20) for stray in found}), [])
