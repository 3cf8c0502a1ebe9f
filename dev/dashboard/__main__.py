from dev.dashboard.board import DASHBOARD, dashboard_json

if __name__ == "__main__":
    DASHBOARD.write_text(dashboard_json())
