from django.db import migrations

PRICES = {"Coffee beans": "12.50", "Coffee grinder": "48.00", "Green tea": "6.20", "Mug": "9.00"}


def add_products(apps, schema_editor):
    Product = apps.get_model("shop", "Product")
    Product.objects.bulk_create(Product(name=name, price=price, stock=100_000) for name, price in PRICES.items())


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.RunPython(add_products, migrations.RunPython.noop)]
