from django.urls import path
from health_check.views import HealthCheckView

from shop import views

# /health/pool needs no entry here.
urlpatterns = [
    path("products", views.products),
    path("search", views.search),
    path("orders", views.place_order),
    path("orders/<int:order_id>", views.order),
    path("report", views.report),
    path("health/", HealthCheckView.as_view(checks=["pool_integrations.django.health.DatabasePool"])),
]
