from django import forms
from django.db import connection, transaction
from django.db.models import Sum
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

from pool_integrations import use_pool
from shop.models import Order, Product

PRODUCT_FIELDS = ("id", "name", "price", "stock")


class OrderForm(forms.Form):
    product = forms.IntegerField()
    quantity = forms.IntegerField(min_value=1)


def products(request):
    return JsonResponse({"products": list(Product.objects.values(*PRODUCT_FIELDS))})


def search(request):
    found = Product.objects.filter(name__icontains=request.GET.get("q", ""))
    return JsonResponse({"products": list(found.values(*PRODUCT_FIELDS))})


@require_POST
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse({"error": "Give a product's id and a quantity of 1 or more."}, status=400)
    quantity = form.cleaned_data["quantity"]
    with transaction.atomic():
        product = get_object_or_404(Product.objects.select_for_update(), pk=form.cleaned_data["product"])
        if product.stock < quantity:
            return JsonResponse({"error": f"Only {product.stock} left."}, status=409)
        product.stock -= quantity
        product.save(update_fields=["stock"])
        placed = Order.objects.create(product=product, quantity=quantity, total=product.price * quantity)
    return JsonResponse({"id": placed.pk}, status=201)


def order(request, order_id):
    return JsonResponse(get_object_or_404(Order.objects.values("id", "quantity", "total"), pk=order_id))


@use_pool("reports")
def report(request):
    sales = list(Product.objects.values("name").annotate(revenue=Sum("order__total")).order_by("name"))
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(0.5)")  # As slow as it would be with years of orders.
    return JsonResponse({"sales": sales})
